#pragma once

#include "pp/group.h"
#include "pp/protocol/link/connection_order.h"
#include "pp/stage.h"

namespace preshape::pp {

/// This stage's copies of the parameters that other stages use too.
class TiedWeights {
 public:
  TiedWeights() = default;
  /// Throws Error if the stage lacks a parameter that the plan gives it.
  TiedWeights(const std::vector<TiedParameter>& tied, const Stage& stage, int rank);

  /// Tells the ranks that share each parameter what this copy is like.
  void announce(Group& group) const;
  /// Throws Error unless they have said the same. A copy that is frozen on one rank alone would
  /// leave the others waiting for its gradient.
  void compare(Group& group) const;
  /// The links that sum() needs, in an order that all ranks follow.
  std::vector<Transfer> links() const;

  /// Sets aside the gradients of earlier steps, which are summed already.
  void begin_step();
  /// Gives every copy the same sum of this step's gradients, on top of the earlier ones.
  void sum(Group& group);
  /// After a failed step, puts the earlier gradients back.
  void restore();

 private:
  struct Copy {
    std::string name;
    /// Sorted. The first one adds up.
    std::vector<int64_t> stages;
    at::Tensor parameter;
    std::optional<at::Tensor> earlier;

    std::string description() const;
  };

  int rank_ = 0;
  std::vector<Copy> copies_;
};

}  // namespace preshape::pp
