#pragma once

#include <map>

#include "pp/estimate/costs.h"

namespace preshape::estimate {

/// The number of blocks in each stage.
using Cut = std::vector<int64_t>;

Cut current_cut(const Measurements& measured);

/// The costs of one batch's step if blocks moved between stages. A block takes its time, its
/// memory, its weights and its share of the optimizer with it, and all else stays in its stage.
class BlockCosts {
 public:
  /// `measured` must outlive this.
  BlockCosts(const Measurements& measured, size_t batch, Run run = {});

  Costs under(const Cut& cut) const;

  /// Over the whole step: the time of a block, and that of a stage without its blocks.
  double block_seconds(size_t block) const;
  double fixed_seconds(size_t stage) const;

 private:
  /// One block's work on one microbatch. Its backward is whole, or split into two halves.
  struct Passes {
    Usage forward;
    Usage whole;
    Usage input;
    Usage weight;
    bool was_split = false;
  };
  struct Block {
    Weights weights;
    size_t stage = 0;
    std::map<int64_t, Passes> microbatches;
  };
  /// The work of an action that stays, in the order in which it runs round the blocks.
  struct Fixed {
    Usage before;
    Usage after;
  };
  using Pass = Usage Passes::*;

  /// Which of a block's passes runs in the action; null if none does.
  static Pass pass_of(const Action& action);
  void read_stage(size_t index, size_t batch, Run run, size_t first_block);
  void share_weight_gradients(size_t index, size_t first_block);
  void fill_in_backwards();

  const Measurements* measured_;
  /// With the work of the blocks left out of the actions that have a pass.
  Costs base_;
  /// By rank, and then by action.
  std::vector<std::vector<Fixed>> fixed_;
  std::vector<Block> blocks_;
};

}  // namespace preshape::estimate
