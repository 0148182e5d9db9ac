#pragma once

#include "pp/estimate/block_costs.h"
#include "pp/estimate/simulation.h"

namespace preshape::estimate {

struct BetterCut {
  Cut blocks;
  /// Of the first batch.
  Costs costs;
  /// The current step's time, divided by this cut's.
  double speedup = 1;
  /// For each rank, over all batches.
  std::vector<double> peaks;
};

/// The cut with the shortest step among those in which each rank needs at most `memory` bytes.
///
/// Returns `nullopt` if none fits, or if the current cut fits and the gain is within the noise: it
/// must exceed 3% with the times of each run that was measured, or of all but one of four or more.
/// Each stage keeps a block, except a first or last stage that has other weights. Up to a limit on
/// the work, every cut is tried; beyond it, the search moves single blocks from an even spread of
/// time.
std::optional<BetterCut> better_cut(const Measurements& measured, const Simulation& simulation,
                                    std::optional<double> memory);

}  // namespace preshape::estimate
