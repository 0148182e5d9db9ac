#pragma once

#include "pp/protocol/forecaster.h"

namespace preshape {

/// Decides how one stage is readied for a step: which of its sizes the compiler should treat as
/// dynamic, and on which microbatches it is primed.
class Preparer {
 public:
  Preparer(Forecaster& stage, const Setup& setup, const StepRules& rules)
      : stage_(&stage), setup_(&setup), rules_(&rules) {}

  /// Looks at what the stage will be given, by a forecast or a guess; `incoming` is null on stage
  /// 0.
  const Brief& assess(const Forecast* incoming);
  /// Forecast::compiles.
  bool compiles() const { return compiles_; }
  /// Tells the next stage what varies, and whether the step will compile.
  void pass_on(Forecast& outgoing) const;

  /// The trace that must come before choose(), if there is one.
  std::optional<Action> examine();
  /// Adds the stage's part. Returns why it goes without a priming that it needs, if it does.
  std::string choose(action::Prime& prime);

  /// After the first step: why a later run will not prime the stage; empty if it will.
  std::string outlook() const;

  /// The answer to Cue::reads_ranges: one item for each tensor that microbatch 0 received.
  void saw_ranges(std::vector<ValueRange> ranges) { ranges_ = std::move(ranges); }
  /// After the step's transfers. `upstream` is null on stage 0.
  void learn(const Boundary* upstream);

 private:
  const StageStep& step() const { return stage_->step(); }
  Warmth& warmth() const { return *step().warmth; }
  int64_t setting() const { return rules_->training ? step().condition : -1 - step().condition; }
  bool is_fresh() const { return !fresh_.empty(); }
  bool is_known(int64_t microbatch) const;

  Dimensions varying_dimensions(int64_t microbatch, const Forecast* incoming) const;
  Dimensions announced_dimensions(int64_t microbatch) const;
  Sizes dynamic_sizes(int64_t microbatch) const;
  void find_fresh();
  bool is_first(int64_t microbatch) const { return rules_->opening && microbatch == fresh_.at(0); }
  bool needs_findings(int64_t microbatch) const;
  std::string obstacle(int64_t microbatch) const;
  std::vector<int64_t> due() const;

  Forecaster* stage_;
  const Setup* setup_;
  const StepRules* rules_;
  Brief brief_;
  bool compiles_ = false;
  /// For each microbatch, as forecast. The last is filled in only if some shape is new.
  std::vector<Prediction> received_;
  std::vector<StageInputs> inputs_;
  std::vector<Dimensions> varying_;
  /// One microbatch for each new kind of shape, the best to prime on first.
  std::vector<int64_t> fresh_;
  /// What the compiler was told in this step, for each microbatch.
  std::vector<Sizes> cued_;
  std::vector<ValueRange> ranges_;
  /// The predictor that last got the habits, and Warmth::changes() at that time.
  std::pair<const Predictor*, int64_t> remembered_;
};

}  // namespace preshape
