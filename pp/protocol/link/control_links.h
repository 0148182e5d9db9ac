#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "pp/protocol/link/wire.h"

namespace preshape {

enum class Subject : uint8_t {
  kForecast,
  kNote,
  kGradientNote,
  kOutOfBand,
  kGradientOutOfBand,
  kRound,
  kSummary,
  kTie,
  kPrimed,
  kRestorable,
  kStillWaiting,
};

/// Messages from one rank on one topic arrive in order.
struct Topic {
  Subject subject = Subject::kRound;
  int64_t boundary = 0;

  auto operator<=>(const Topic&) const = default;
};

/// One rank's end of the control links of a process group. All the group's schedules share it.
///
/// The ranks form a ring, and a message for any other rank is passed along. This class does no I/O:
/// its owner carries the frames. Only await() and failure() can block. Any thread may call any
/// method.
class ControlLinks {
 public:
  /// Hands a frame to a neighbour. It must not block, nor call back.
  using Transmit = std::function<void(int64_t neighbour, std::string frame)>;

  /// `members` are the group's global ranks. Every other rank here is a place in that list.
  ControlLinks(std::vector<int64_t> members, int64_t rank, Transmit transmit);

  int64_t rank() const { return rank_; }
  int64_t size() const { return std::ssize(members_); }
  int64_t global_rank(int64_t rank) const { return members_.at(rank); }
  /// "rank 5", by the global rank.
  std::string name(int64_t rank) const;
  std::set<int64_t> neighbours() const;

  void send(int64_t to, Topic topic, std::string_view message);
  /// The next message, if it has come. Throws Error if it never will.
  std::optional<std::string> take(int64_t from, Topic topic);
  /// Sends `message` to every rank, this one included.
  void broadcast(std::string_view message, Subject subject = Subject::kRound);

  /// Stops the job on all ranks. Only the first reason counts.
  void abort(const std::string& reason);
  /// Empty unless a rank has stopped the job. After a transfer has failed, give some `patience`,
  /// since the reason travels on the control links and may come later.
  std::string failure(std::chrono::duration<double> patience = {}) const;

  /// Numbers the schedules of the group, which all ranks start in one order.
  int64_t new_schedule();
  /// How many steps this rank has ended, over all schedules.
  int64_t steps() const;
  void end_step();

  /// Publishes a notice, which is a key and a value that all ranks can read. Unless it is `urgent`,
  /// it is sent only when a rank calls caught_up().
  void post(const std::string& key, const std::string& value, bool urgent);
  /// Says that the notices whose keys start with `prefix` are no longer needed here. They are
  /// dropped once several more have been retired, since another rank may still ask for them.
  void retire(std::string prefix);
  /// The notices from the steps that this rank has ended, by key.
  std::map<std::string, std::string> board() const;
  /// Changes whenever a notice arrives.
  int64_t notices() const;
  /// Whether board() is complete. The first call after a step asks the others, which answer once
  /// they have ended that step, without their trainers' help.
  bool caught_up();

  /// Changes whenever anything arrives.
  int64_t arrivals() const;
  /// Returns false if arrivals() is still `seen` after `patience`.
  bool await(int64_t seen, std::chrono::duration<double> patience) const;

  /// For the owner: a frame has come from a neighbour, or the link to it has closed.
  void deliver(int64_t neighbour, std::string_view frame);
  void lose(int64_t neighbour);

 private:
  enum class Kind : uint8_t { kMessage, kBroadcast, kNotice, kQuestion, kAnswer, kAbort };

  Writer header(Kind kind) const;
  void route(int64_t to, std::string frame);
  void spread(int64_t origin, const std::string& frame);
  void stop(const std::string& reason);
  void pin(const std::string& key, int64_t step, std::string value);
  void send_notice(const std::string& key);
  void answer();
  void absorb(Kind kind, int64_t origin, Reader& reader);

  const std::vector<int64_t> members_;
  const int64_t rank_;
  const Transmit transmit_;
  mutable std::mutex mutex_;
  mutable std::condition_variable arrived_;
  int64_t arrivals_ = 0;
  std::map<std::pair<int64_t, Topic>, std::deque<std::string>> inboxes_;
  std::set<int64_t> lost_;
  std::string failure_;
  int64_t schedules_ = 0;
  int64_t steps_ = 0;

  /// For each key, its values by the step that posted them.
  std::map<std::string, std::map<int64_t, std::string>> board_;
  std::set<std::string> unsent_;
  std::deque<std::string> retired_;
  int64_t notices_ = 0;
  /// The steps after which some rank wants an answer.
  std::set<int64_t> questions_;
  int64_t asked_ = 0;
  /// For each rank, the number of steps up to which its notices have all come.
  std::vector<int64_t> answered_;
};

/// An all-gather of one message from each rank, which never blocks.
class Round {
 public:
  Round(ControlLinks& links, std::string_view message) : links_(&links) {
    links.broadcast(message);
  }

  /// The first rank that has not been heard yet, if there is one.
  std::optional<int64_t> missing();
  /// By rank.
  const std::vector<std::string>& messages() const { return messages_; }

 private:
  ControlLinks* links_;
  std::vector<std::string> messages_;
};

/// The error for a rank that has sent nothing for `seconds`.
std::string silence(const ControlLinks& links, int64_t rank, std::string_view what, double seconds);

/// These block until one message, or a whole Round, has come. After the time-out they throw Error,
/// naming the silent rank.
std::string receive(ControlLinks& links, int64_t from, Topic topic, std::string_view what,
                    double timeout_seconds);
std::vector<std::string> exchange(ControlLinks& links, std::string_view message,
                                  std::string_view what, double timeout_seconds);

}  // namespace preshape
