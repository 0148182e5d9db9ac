#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>

#include "pp/control/sockets.h"
#include "pp/control/store_rounds.h"
#include "pp/protocol/link/control_links.h"

namespace preshape {

/// Carries the frames of one group's ControlLinks: over sockets, whose addresses the ranks exchange
/// through the Store, and through the Store itself between neighbours that cannot reach each other.
///
/// The owner makes the Store calls, on a thread that it can leave behind, since a call to a frozen
/// Store never returns:
///
///     StoreReply reply;
///     while (const auto call = network->next_call(reply)) reply = perform(*call);
///
/// That loop ends as soon as all of this rank's links are direct.
class ControlNetwork {
 public:
  /// `members` are the global ranks of the group, and `rank` is this process's place among them.
  ControlNetwork(std::vector<int64_t> members, int64_t rank, double timeout_seconds);
  ~ControlNetwork() { close(); }

  ControlLinks& links() { return links_; }

  std::optional<StoreCall> next_call(const StoreReply& reply);
  /// Call this in place of next_call() when a Store call has failed.
  void lose_store(const std::string& cause);

  /// Waits up to `patience` for the links, and returns whether they are up. Throws Error, with the
  /// cause, if they never will be.
  bool await_links(std::chrono::duration<double> patience);
  /// Once they are up: a prefix for Store keys, which no other attempt or group uses.
  std::string store_prefix() const { return rounds_.private_prefix(); }
  /// Waits, up to the time-out, until all that was sent has left this process.
  void flush();
  /// Ends the loop of Store calls.
  void close();

 private:
  /// A link that runs through the Store, as numbered chunks of its stream.
  struct Detour {
    std::string unsent;
    int64_t sent = 0;
    int64_t read = 0;
  };
  enum class Phase : uint8_t { kNew, kAddresses, kReachability, kUp };

  void transmit(int64_t peer, const std::string& frame);
  void receive(int64_t peer, std::string_view bytes);
  std::optional<StoreCall> set_up(const StoreReply& reply);
  std::optional<StoreCall> carry(const StoreReply& reply);
  /// The rank that `rank` calls, and the one that calls it; negative if there is none.
  int64_t callee(int64_t rank) const;
  int64_t caller() const;

  ControlLinks links_;
  StoreRounds rounds_;
  double timeout_seconds_;
  /// For each neighbour, the bytes of a frame that is not yet whole. One thread uses each.
  std::map<int64_t, std::string> partial_;
  /// The neighbour whose next chunk the last call asked for.
  std::optional<int64_t> peeking_;
  int64_t turn_ = -1;
  int64_t idle_turns_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::kNew;
  std::chrono::steady_clock::time_point last_reply_ = std::chrono::steady_clock::now();
  std::string failure_;
  bool closed_ = false;
  bool writing_ = false;
  std::map<int64_t, Detour> detours_;
  /// This comes last, so that its thread ends before the other members are destroyed.
  Sockets sockets_;
};

}  // namespace preshape
