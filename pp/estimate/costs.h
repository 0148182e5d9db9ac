#pragma once

#include "pp/estimate/measurements.h"

namespace preshape::estimate {

/// The cost of some work. Its bytes count from what was allocated when it began.
struct Usage {
  double seconds = 0;
  double peak = 0;
  double change = 0;

  /// This work, and then `next`.
  Usage then(const Usage& next) const;
  Usage scaled(double factor) const { return {seconds * factor, peak * factor, change * factor}; }
};

struct RankCosts {
  /// One for each of Rank::actions.
  std::vector<Usage> actions;
  /// What stays allocated between steps.
  double resident = 0;
  Usage optimizer;

  /// The most that is allocated, in the schedule's step and then the optimizer's.
  double peak() const;
};

/// For each rank.
using Costs = std::vector<RankCosts>;

/// Chooses among the runs of a segment: one of them, counted round, or else their median.
using Run = std::optional<size_t>;

/// How often the first batch was timed, in the stage that was timed most often.
size_t most_runs(const Measurements& measured);

Usage usage_of(const Stage& stage, const Segment& segment, Run run = {});

/// The costs of a batch's step, as they were measured.
Costs measured_costs(const Measurements& measured, size_t batch, Run run = {});

/// A rank's peak, and what it holds at that moment. The other fields add up to `peak`.
struct Memory {
  double peak = 0;
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  /// With temporaries, transfers, and FSDP's unsharded copies.
  double activations = 0;
  double other = 0;
};

/// For each rank, in the batch in which it needs most.
std::vector<Memory> peak_memory(const Measurements& measured);

}  // namespace preshape::estimate
