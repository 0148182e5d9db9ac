#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pp/protocol/report/record.h"
#include "tools/cli/table.h"
#include "tools/cli/timeline.h"

namespace preshape::cli {

/// A step in which some rank compiled.
struct CompiledStep {
  /// Counts the trainer's steps, from 1.
  int64_t step = 0;
  double seconds = 0;
  /// In rank order.
  std::vector<int64_t> compiles;
};

/// What one execution of the trainer reported.
struct Run {
  /// Each rank's first step, in rank order.
  std::vector<StepRecord> first;
  /// When the last rank entered its first step.
  double origin = 0;
  /// From `origin` until the last rank left that step.
  double first_seconds = 0;
  /// The median of the later steps that compiled nothing, each timed like the first.
  std::optional<double> steady_seconds;
  /// The time above that in the first step, and in each that probed, traced, primed or compiled.
  std::optional<double> startup_seconds;
  std::vector<CompiledStep> compiled;
  int64_t warmup_messages = 0;
  /// Over all ranks and steps.
  int64_t compiles = 0;
  int64_t headers = 0;
  int64_t corrections = 0;
  /// Of the first step. One rank's miss makes it a miss.
  CacheOutcome cache = CacheOutcome::kNone;
};

/// `records` are in the order of read_reports, and not empty.
Run run_of(const std::vector<StepRecord>& records);

/// The runs of one setting. Runs with the same index were made one after another.
struct Series {
  /// "off", "cold", "warm" or "rehearsed".
  std::string name;
  /// For pictures.
  std::string title;
  /// Off has none if stock PyTorch cannot run the trainer.
  std::vector<Run> runs;

  /// The run with the median first step; of two, the faster.
  const Run& typical() const;
};
/// Off, cold and warm, and then rehearsed if that was asked for.
using Comparison = std::vector<Series>;

struct Spread {
  double median = 0;
  double min = 0;
  double max = 0;
};
/// Nothing if there are no values.
std::optional<Spread> spread_of(std::vector<double> values);

/// A rank's first step from the run's origin on, with no gap or overlap, and starts that count from
/// the origin. Time that no span covers is the phase "waiting"; a span inside another wins.
std::vector<Span> phases_of(const Run& run, const StepRecord& step);

/// The phases that occur in the typical runs, in the order in which a step passes through them.
std::vector<std::string> phase_names(const Comparison& comparison);

/// The first step of each setting's typical run.
Timeline first_steps(const Comparison& comparison);

}  // namespace preshape::cli
