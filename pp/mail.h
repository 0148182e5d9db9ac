#pragma once

#include <deque>
#include <vector>

#include "pp/group.h"
#include "pp/tensors.h"

/// One step's messages to and from a neighbour. A message is one microbatch's tensors.
namespace preshape::pp {

/// Receives into two slots in turn.
class Inbox {
 public:
  Inbox(Group& group, int peer, std::vector<Signature> messages);

  int64_t bytes_needed() const { return kSlots * slot_bytes_; }
  void use(at::Tensor bytes) { memory_ = std::move(bytes); }
  /// Posts the receives of the first `count` messages, as far as slots are free.
  void post(int64_t count);
  /// Waits for the next message, which must have been posted. The tensors lie in its slot, and
  /// the next post() may overwrite them.
  Tensors take();

 private:
  static constexpr int64_t kSlots = 2;

  Tensors places(int64_t message) const;

  Group& group_;
  int peer_;
  std::vector<Signature> messages_;
  int64_t slot_bytes_ = 0;
  at::Tensor memory_;
  int64_t taken_ = 0;
  std::deque<std::vector<Completion>> posted_;
};

/// Keeps each message alive until it has left.
class Outbox {
 public:
  Outbox(Group& group, int peer) : group_(group), peer_(peer) {}

  void send(const Tensors& message);
  /// Waits until no more than the last `count` messages are under way.
  void drain(size_t count = 0);

 private:
  Group& group_;
  int peer_;
  std::deque<std::pair<Tensors, std::vector<Completion>>> sent_;
};

}  // namespace preshape::pp
