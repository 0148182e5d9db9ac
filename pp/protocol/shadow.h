#pragma once

#include <map>

#include "pp/protocol/forecaster.h"

namespace preshape {

/// Shadow mode's two questions: can PyTorch run a step at all, and what would preshape have saved?
class Shadow {
 public:
  /// Why the fixed shapes of PyTorch's round would not carry the stage's outputs in this step;
  /// empty if they would.
  std::string stock_obstacle(const Forecaster& stage, const Forecast& outputs, bool training);

  /// Takes every rank's reason, and returns whether preshape must carry the step.
  bool decide(const std::vector<std::string>& obstacles, bool logs);
  void disagree(const std::string& fault);
  /// Ends the step: says how it went, if that is news.
  ShadowRecord conclude(const StepRecord& record, bool opening);

 private:
  /// By stage and mode: the shapes that the trainer gave it when PyTorch last probed.
  std::map<std::pair<int64_t, bool>, Shapes> probed_;
  std::string obstacle_;
  std::string fault_;
  bool warned_ = false;
};

}  // namespace preshape
