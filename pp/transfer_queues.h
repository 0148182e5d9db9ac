#pragma once

#include <deque>
#include <vector>

#include "pp/executor.h"

/// One step's messages to and from a neighbour. A message is one microbatch's tensors.
namespace preshape::pp {

/// Receives into two slots in turn. At the pipeline's end, every message is empty.
class ReceiveQueue {
 public:
  /// `memory` holds the slots from step to step, and grows if it must.
  ReceiveQueue(Group& group, Executor& executor, Direction direction, at::Tensor& memory);

  /// Posts the receives of the first `count` messages, as far as they are known and slots are free.
  void post(int64_t count);
  /// Waits for the next message. The tensors lie in its slot, and the next post() may overwrite
  /// them. An activation requires a gradient if one must travel back.
  Tensors take();

 private:
  static constexpr int64_t kSlots = 2;

  struct Posted {
    Tensors places;
    std::vector<Completion> completions;
  };

  bool post_next(bool block);

  Group& group_;
  Executor& executor_;
  Direction direction_;
  int peer_;
  at::Tensor& memory_;
  int64_t taken_ = 0;
  std::deque<Posted> posted_;
};

/// Keeps each message alive until it has left.
class SendQueue {
 public:
  SendQueue(Group& group, Executor& executor, Direction direction)
      : group_(group), executor_(executor), direction_(direction) {}

  /// Returns the types as the other end has them, which say what gradients will come back.
  Signature send(const Tensors& message, Signature types);
  /// Waits until no more than the last `count` messages are under way.
  void drain(size_t count = 0);

 private:
  Group& group_;
  Executor& executor_;
  Direction direction_;
  int64_t count_ = 0;
  std::deque<std::pair<Tensors, std::vector<Completion>>> sent_;
};

}  // namespace preshape::pp
