#pragma once

#include <map>

#include "pp/protocol/predict/forecaster.h"

namespace preshape {

/// In shadow mode, finds whether PyTorch can run a step, and how much time preshape would save.
class Shadow {
 public:
  /// Why the fixed shapes of PyTorch's round would not carry the stage's outputs in this step;
  /// empty if they would.
  std::string stock_obstacle(const Forecaster& stage, const Forecast& outputs, bool training);

  /// Takes every rank's reason, and returns whether preshape must carry the step.
  bool decide(const std::vector<std::string>& obstacles, bool logs);
  void disagree(const std::string& fault);
  /// How long the warm-up round took on this rank, and how much of that the rank worked.
  void probed(double seconds, double own_seconds);
  /// Each rank sends its costs() to the others, and passes all ranks' to add_up().
  std::string costs(const std::vector<const StageStep*>& stages, Priming setting);
  void add_up(const std::vector<std::string>& costs);
  /// Ends the step. It logs a disagreement, or else the saving in an opening step. There is
  /// no saving to tell of unless the trainer `has_round`, which is a warm-up round.
  ShadowRecord conclude(const StepRecord& record, bool opening, bool has_round);

 private:
  /// By stage and mode: the shapes that the trainer gave it when PyTorch last probed.
  std::map<std::pair<int64_t, bool>, Shapes> probed_;
  std::string obstacle_;
  std::string fault_;
  bool warned_ = false;
  double round_seconds_ = 0;
  double own_seconds_ = 0;
  /// The part of the round that preshape would pay too, in the stages' slow first calls.
  double priming_seconds_ = 0;
};

}  // namespace preshape
