#pragma once

#include "pp/estimate/costs.h"

namespace preshape::estimate {

struct SimulatedStep {
  /// By rank, and then by action: when it starts. A last item says when the rank has finished.
  std::vector<std::vector<double>> starts;
  /// Until the last rank has finished.
  double schedule_seconds = 0;
  /// Of the slowest rank. The optimizers start together, as they do after gradient clipping.
  double optimizer_seconds = 0;

  double seconds() const { return schedule_seconds + optimizer_seconds; }
};

/// Plays each rank's actions in order, in virtual time.
///
/// A transfer starts when both its ends have been posted and its link is free, and ends for both
/// at once. Each ordered pair of ranks has a link of its own. A transfer of no bytes is never made.
class Simulation {
 public:
  /// `measured` must outlive this. `bandwidth` is in bytes a second; with none, transfers take no
  /// time.
  Simulation(const Measurements& measured, std::optional<double> bandwidth);

  /// Throws Error if the ranks would wait for each other for ever.
  SimulatedStep play(const Costs& costs) const;

 private:
  struct Message {
    size_t link = 0;
    double seconds = 0;
  };

  const Measurements* measured_;
  std::vector<Message> messages_;
  size_t links_ = 0;
  /// By rank, and then by action: the messages that it posts or waits for.
  std::vector<std::vector<std::vector<size_t>>> involved_;
};

/// How far the step's time differs between the runs that were measured, as a share of that time.
double noise_of(const Measurements& measured, const Simulation& simulation);

/// The stage with the most work, on the rank with the most work.
int64_t limiting_stage(const Measurements& measured, const Costs& costs);

/// The seconds in which the rank works, with its optimizer.
double busy_seconds(const RankCosts& costs);

}  // namespace preshape::estimate
