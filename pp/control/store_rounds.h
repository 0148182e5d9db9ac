#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace preshape {

/// One operation on a c10d Store, which the caller performs. None waits for a key: a TCPStore
/// serves one call at a time, so that would block the trainer's other threads.
struct StoreCall {
  enum class Op {
    kSet,
    kAppend,
    /// Adds 1. The reply is the new count, in decimal.
    kIncrement,
    /// The reply is the value, or nothing if the key is absent.
    kPeek,
    kDelete,
  };

  Op op = Op::kSet;
  std::string key;
  std::string value;
};

using StoreReply = std::optional<std::string>;

/// Rounds in which every rank of a group posts one message and reads all the others, through the
/// group's Store. A rank polls for the end of a round, which leaves one key in the Store. Keys left
/// by an earlier attempt at the job are never read.
///
/// Use it from one thread:
///
///     rounds.begin(message, "agreement");
///     StoreReply reply;
///     while (const auto call = rounds.next(reply)) reply = perform(*call);
class StoreRounds {
 public:
  /// `members` are the global ranks of the group, and `rank` is this process's place among them.
  StoreRounds(std::vector<int64_t> members, int64_t rank, double timeout_seconds);
  StoreRounds(const StoreRounds&) = delete;
  StoreRounds& operator=(const StoreRounds&) = delete;

  /// Starts a round. `message` has no newline; `phase` names the round in a time-out's message.
  void begin(const std::string& message, std::string phase);

  /// Takes the reply to the last call and gives the next one, or nullopt at the end. Throws Error,
  /// naming the absent ranks, after a time-out. It sleeps between polls, for at most 50 ms.
  std::optional<StoreCall> next(const StoreReply& reply);

  /// The last round's messages, by rank in the group.
  const std::vector<std::string>& messages() const { return messages_; }
  /// After a round: a prefix for keys, which no other attempt or group uses.
  std::string private_prefix() const { return prefix_ + epoch_ + '/'; }

 private:
  using Handler = std::function<void(const StoreReply&)>;

  void queue(StoreCall::Op op, std::string key, std::string value = "", Handler handler = {});
  std::string key(std::string_view name, int64_t round) const;
  bool pause();
  void poll(const std::string& key, Handler handler);
  void enter(const std::string& line);
  void post(const std::string& line, Handler otherwise);
  void host();
  void await();
  void finish(const std::string& log);
  void time_out();
  std::string absence(const std::vector<int64_t>& ranks) const;

  std::vector<int64_t> members_;
  int64_t rank_;
  double timeout_seconds_;
  std::string prefix_;
  /// Chosen by the first rank for this attempt; empty until this rank has joined.
  std::string epoch_;
  /// The round that is under way, or else the next one.
  int64_t round_ = 0;
  std::string phase_;
  std::chrono::steady_clock::time_point began_;
  std::set<std::string> welcomed_;
  std::deque<std::pair<StoreCall, Handler>> calls_;
  Handler handler_;
  std::vector<std::string> messages_;
};

}  // namespace preshape
