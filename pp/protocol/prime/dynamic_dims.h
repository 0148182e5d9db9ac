#pragma once

#include "pp/protocol/link/boundary.h"
#include "pp/protocol/step.h"

namespace preshape {

/// Finds which of one stage's sizes vary, so that the compiler can treat them as dynamic from its
/// first compile, and which microbatches have a kind of shape that the stage has not compiled for.
///
/// In every method, `entry` is null if the stage has none, and `incoming` and `upstream` are null
/// on stage 0.
class DynamicDims {
 public:
  DynamicDims(const Setup& setup, const StepContext& context)
      : setup_(&setup), context_(&context) {}

  /// Starts a step, from the forecast of the stage's inputs or from a guess at it.
  void assess(const StageStep& step, const StageEntry* entry, const Forecast* incoming);

  /// Whether the first stage has a new kind of shape, so that compiled stages may compile.
  bool compiles() const { return compiles_; }
  /// In such a step, each microbatch's sizes that vary. In other steps it is empty.
  const std::vector<Sizes>& varying() const { return sizes_; }
  bool any_varies() const;
  /// One microbatch for each new kind of shape, in rising order.
  const std::vector<int64_t>& fresh() const { return fresh_; }
  /// The fresh() microbatches for which hint() needs a trace, to find the sizes inside the stage.
  const std::vector<int64_t>& untraced() const { return untraced_; }
  /// The forecast that assess() was given.
  const Prediction& received(int64_t microbatch) const { return received_.at(microbatch); }
  const Shapes& first_inputs() const { return first_inputs_; }

  /// Tells the next stage what varies, and whether the step compiles.
  void pass_on(const StageEntry* entry, Forecast& outgoing) const;
  /// Returns nullopt in a step that compiles nothing.
  std::optional<action::CompileHint> hint(const StageStep& step, const StageEntry* entry);

  /// Takes one range for each tensor that microbatch 0 received, if the hint asked for them.
  void saw_ranges(std::vector<ValueRange> ranges) { ranges_ = std::move(ranges); }
  /// After the step's transfers, adds its real inputs to the stage's history and its entry.
  void learn(const StageStep& step, StageEntry* entry, const Boundary* upstream);

 private:
  int64_t setting(const StageStep& step) const {
    return context_->training ? step.condition : -1 - step.condition;
  }
  Dimensions varying_dimensions(const StageStep& step, int64_t microbatch,
                                const Forecast* incoming) const;
  Dimensions announced_dimensions(const StageStep& step, int64_t microbatch) const;

  const Setup* setup_;
  const StepContext* context_;
  bool compiles_ = false;
  Shapes first_inputs_;
  /// These have one item for each microbatch. The last three are empty unless a shape is new.
  std::vector<Prediction> received_;
  std::vector<StageInputs> inputs_;
  std::vector<Dimensions> dimensions_;
  std::vector<Sizes> sizes_;
  std::vector<Sizes> hinted_;
  std::vector<int64_t> fresh_;
  std::vector<int64_t> untraced_;
  std::vector<ValueRange> ranges_;
  /// The entry that last got the history's profiles, and CompileHistory::changes() at that time.
  std::pair<const StageEntry*, int64_t> remembered_;
};

}  // namespace preshape
