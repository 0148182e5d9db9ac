#pragma once

#include <map>
#include <memory>
#include <utility>

#include "pp/protocol/link/boundary.h"
#include "pp/protocol/predict/plan_board.h"
#include "pp/protocol/predict/plans.h"
#include "pp/protocol/predict/trace_scheduler.h"

namespace preshape {

/// Predicts one stage's outputs before each step, and learns from the real ones after it.
///
/// In every method, `incoming` and `upstream` are null on stage 0, and `varying` holds the sizes to
/// trace as symbols, for each microbatch or for none.
class Forecaster {
 public:
  Forecaster(int64_t index, const Setup& setup, const StepContext& context,
             const EntryStore& store);

  /// Throws Error if the inputs break PRESHAPE_FIXED_SHAPES.
  void begin(const StageStep& step);
  /// Whether the host must call described() before anything else.
  bool needs_key() const;
  /// `key` is absent if the stage's entry cannot be cached. `obstacle` says why the stage cannot be
  /// traced, if that is known without trying. `embedding` is the type of one row of the stage's
  /// embedding table, if it has one.
  void described(std::optional<CacheKey> key, std::string obstacle,
                 std::optional<BoundTensor> embedding = {});

  /// Fills in `outgoing`, unless it returns an action that must come first.
  std::optional<Action> forecast(const Forecast* incoming, const std::vector<Sizes>& varying,
                                 Forecast& outgoing);
  /// For Setup::late_inputs: notes the first stage's arguments for a microbatch.
  void give(int64_t microbatch, StageInputs given);
  /// For Setup::late_inputs: what the stage will send for `received`, if its exact types are known.
  std::optional<Prediction> forecast_late(int64_t microbatch, const Payload& received);
  /// While forecast() waits for a trace, returns what the next stage is likely to receive, once.
  std::vector<Prediction> guess(const Forecast* incoming);
  /// Starts a trace on such a guess, if the stage would need one for those inputs.
  std::optional<Action> trace_ahead(const Forecast& guess, const std::vector<Sizes>& varying);
  /// After forecast(), returns the actions that lead to a trace of the microbatch.
  std::optional<Action> require_trace(int64_t microbatch, const Payload& received,
                                      const std::vector<Sizes>& varying);
  /// Throws Error if `actual` breaks a promise.
  void guard(const Prediction& expected, const Payload& actual);
  /// Call this after the step's transfers, until it returns no action.
  std::optional<Action> learn(const Boundary* upstream, const Boundary* downstream);
  /// Saves what has changed in the cache, and shares it with the other ranks.
  void publish(PlanBoard& board);

  TraceScheduler& traces() { return traces_; }
  /// Returns null for a stage that needs no cache entry.
  StageEntry* entry() const { return current_ ? current_->entry.get() : nullptr; }
  const StageStep& step() const { return step_; }
  /// What the stage is called with: as forecast, and after the step as it really was.
  const StageInputs& inputs(int64_t microbatch) const { return inputs_.at(microbatch); }
  /// Whether the outputs' sizes are known not to follow from the inputs' sizes.
  bool varies(int64_t microbatch) const {
    return !share_ && current_ && entry()->varies(inputs(microbatch));
  }
  /// Why this step's outputs were not in the cache; empty if they were.
  const std::string& miss() const { return miss_; }

 private:
  /// An entry with its cache key.
  struct OpenEntry {
    std::optional<CacheKey> key;
    std::shared_ptr<StageEntry> entry;
    /// Whether it came from an earlier run, and no real forward has been compared with it yet.
    bool unchecked = false;
    /// StageEntry::changes() when it was last saved, and last shared.
    int64_t saved = 0;
    std::optional<int64_t> posted;
  };
  enum class Learning : uint8_t { kPending, kDescribed, kObserved };

  bool is_last() const { return std::cmp_equal(index_ + 1, setup_->stage_ranks.size()); }
  bool is_promised() const { return context_->config.fixed_shapes || context_->bound; }
  bool always_traces() const;
  bool awaits_trace(const StageInputs& inputs) const;
  action::Trace request(int64_t microbatch, const Payload& received,
                        const std::vector<Sizes>& varying) const;
  void note_miss();
  void hold_to(const std::vector<Shapes>& shapes, std::string_view promise) const;
  void follow_plan(const Forecast* incoming, Forecast& outgoing) const;
  void gather_inputs(const std::vector<const Payload*>& received);
  Prediction predict(int64_t microbatch, const Prediction& received);
  void observe(const std::vector<const Payload*>& received, const Boundary& downstream);
  Json formula() const;

  int64_t index_;
  const Setup* setup_;
  const StepContext* context_;
  const EntryStore* store_;
  std::optional<PlanShare> share_;
  TraceScheduler traces_;
  StageStep step_;
  /// The entries by the id of their key, and by mode and StageStep::condition.
  std::map<std::string, OpenEntry> entries_;
  std::map<std::pair<bool, int64_t>, OpenEntry*> selected_;
  OpenEntry* current_ = nullptr;
  bool rechecks_key_ = false;
  /// Whether the last training step had an output that would need a gradient if it were unfrozen.
  bool could_thaw_ = false;
  std::optional<BoundTensor> embedding_;

  std::vector<StageInputs> inputs_;
  /// Whether the forecast waits for a trace, and whether the next stage has had a guess.
  bool waits_ = false;
  bool has_guessed_ = false;
  Learning learning_ = Learning::kPending;
  /// The microbatches whose outputs the entry did not predict.
  std::vector<int64_t> missed_;
  std::string miss_;
  /// Under PRESHAPE_FIXED_SHAPES: the shapes of each mode's first step.
  std::map<bool, std::vector<Shapes>> fixed_;
  /// Declared outputs that have proved wrong.
  std::optional<Signature> discredited_;
  /// The case and the mode of the formula that was last shared.
  std::pair<const void*, int64_t> formula_source_;
};

}  // namespace preshape
