#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <utility>

#include "pp/protocol/boundary.h"
#include "pp/protocol/plans.h"
#include "pp/protocol/shelf.h"
#include "pp/protocol/step.h"
#include "pp/protocol/terms.h"

namespace preshape {

/// What the first stage receives.
inline const Prediction kNothing{BoundaryState::kPromised};

/// What all of a rank's stages go by in one step.
struct StepRules {
  Terms terms;
  bool training = true;
  int64_t microbatches = 1;
  /// Whether it is the first training step or the first evaluation step.
  bool opening = false;
  bool captured = false;
  /// From bind(): the shapes of stage 0's tensors, for each microbatch or one item for all.
  std::optional<std::vector<Shapes>> bound;
  /// How long the step's start, and then its end, may wait for traces.
  std::chrono::duration<double> patience{};
  std::chrono::steady_clock::time_point deadline;

  bool prepares() const {
    return terms.mode == StepMode::kPlanned && (terms.primes || terms.compiles);
  }
};

/// What priming asks of a step's traces.
struct Brief {
  /// For each microbatch, or for none: sizes to trace as symbols.
  std::vector<Sizes> varying;
  /// Whether they must say what the forward changes, and Case::later.
  bool effects = false;
  bool later = false;
  /// Whether the stage is to be traced even if nobody needs its outputs.
  bool examined = false;
};

/// Works out one stage's outputs before each step, and learns from them after it.
class Forecaster {
 public:
  Forecaster(int64_t index, const Setup& setup, const StepRules& rules, const Shelf& shelf);

  /// Throws Error if the inputs break PRESHAPE_FIXED_SHAPES.
  void begin(StageStep step);
  /// Whether it must be described before anything else.
  bool needs_key() const { return needs_key_; }
  void set_brief(Brief brief) { brief_ = std::move(brief); }
  /// Starts a trace on what the stage may receive, if the forecast would then need one.
  std::optional<Action> trace_ahead(const Forecast& guess);
  /// Fills in `outgoing`, unless something must be done first. `incoming` is null on stage 0.
  std::optional<Action> forecast(const Forecast* incoming, Forecast& outgoing);
  /// While the forecast waits for a trace: what the next stage is likely to receive, once.
  std::vector<Prediction> guess(const Forecast* incoming);
  /// After the forecast: waits for a trace that covers the microbatch, with its `effects` if asked.
  std::optional<Action> examine(int64_t microbatch, const Payload& received, bool effects);
  /// Throws Error if `actual` breaks a promise.
  void guard(const Prediction& expected, const Payload& actual);
  /// After the step's transfers. `upstream` is null on stage 0, and `downstream` on the last.
  std::optional<Action> learn(const Boundary* upstream, const Boundary* downstream);

  /// Nothing stands for a stage whose findings cannot be cached. `obstacle` says why it cannot be
  /// traced, if that is known without trying.
  void described(std::optional<CacheKey> key, std::string obstacle);
  /// What the first stage turns each token into, if it looks tokens up.
  void set_embedding(BoundTensor row) { embedding_ = std::move(row); }
  /// Takes what make_case does.
  void traced(const Json& findings);
  void trace_failed(const std::string& reason, bool value_dependent);

  /// Null for a stage that needs no cache entry.
  Predictor* predictor() const { return current_ ? &current_->predictor : nullptr; }
  /// Whether the outputs' sizes are known not to follow from the inputs'.
  bool varies(int64_t microbatch) const {
    return current_ && current_->predictor.varies(inputs_.at(microbatch));
  }
  const StageStep& step() const { return step_; }
  const StageInputs& given(int64_t microbatch) const;
  /// Why this step's outputs were not in the cache; empty if they were.
  const std::string& miss() const { return miss_; }
  int64_t traces() const { return traces_; }

  /// After the step: what a later run will forecast, why a trace fails, and the outputs' formulas.
  Prediction foresee(int64_t microbatch, bool exact) const;
  std::string obstacle() const;
  std::vector<TensorSpec> output_formulas() const;

  /// Saves what has changed, and pins it on the board, under "entry/" and `formula_key`.
  void publish(ControlLinks& links, const std::string& formula_key);

 private:
  /// A predictor with its place in the cache.
  struct Filed {
    std::optional<CacheKey> key;
    Predictor predictor;
    int64_t saved = 0;
    std::optional<int64_t> posted;
  };
  struct Attempt {
    TraceRequest request;
    std::shared_ptr<Filed> filed;
    /// Whether the stage has really had these inputs. A forecast of them may have been wrong.
    bool real = false;
    bool awaited = false;
    std::optional<std::pair<std::string, bool>> failure;
    bool later = false;
    /// Whether its inputs are a guess. What it finds is then held until the forecast bears that
    /// out.
    bool guessed = false;
    std::shared_ptr<const Json> findings;
  };

  bool is_last() const { return std::cmp_equal(index_ + 1, setup_->stage_ranks.size()); }
  bool is_promised() const { return rules_->terms.fixed_shapes || rules_->bound; }
  void hold_to(const std::vector<Shapes>& shapes, std::string_view promise) const;
  void follow_plan(const Forecast* incoming, Forecast& outgoing) const;
  void gather_inputs(const std::vector<const Payload*>& received);
  void gather_inputs(const Forecast* incoming);
  std::optional<Action> trace(int64_t microbatch, const Payload& received, bool real, bool wait,
                              bool effects = false);
  Action start_trace(int64_t microbatch, const Payload& received, bool real);
  void count_trace();
  void settle_guess();
  Prediction predict(int64_t microbatch, const Prediction& received);
  void accept_failure();
  [[noreturn]] void refuse_strictly(const std::string& reason) const;
  Json formula() const;

  int64_t index_;
  const Setup* setup_;
  const StepRules* rules_;
  const Shelf* shelf_;
  std::optional<PlanShare> share_;
  StageStep step_;
  /// By the key's id; and the one in use, by mode and StageStep::condition.
  std::map<std::string, std::shared_ptr<Filed>> filed_;
  std::map<std::pair<bool, int64_t>, std::shared_ptr<Filed>> selected_;
  std::shared_ptr<Filed> current_;
  std::string obstacle_;
  bool needs_key_ = false;
  /// Whether the last training step had an output that would need a gradient if it were unfrozen.
  bool could_thaw_ = false;

  /// For each microbatch: as forecast, and after the step as they really were.
  std::vector<StageInputs> inputs_;
  std::optional<Attempt> attempt_;
  Brief brief_;
  std::optional<BoundTensor> embedding_;
  /// Whether the forecast waits for a trace, and whether guess() has answered for that.
  bool holds_up_ = false;
  bool has_guessed_ = false;
  bool polled_ = false;
  /// Set once a trace with symbols has failed.
  bool concrete_ = false;
  enum class Learning : uint8_t { kPending, kDescribed, kObserved } learning_ = Learning::kPending;
  std::map<bool, std::vector<Shapes>> fixed_;
  /// Declared outputs that have proved wrong.
  std::optional<Signature> discredited_;
  std::string miss_;
  int64_t traces_ = 0;
  /// What the last formula on the board was made from.
  std::pair<const void*, int64_t> formula_source_;
};

}  // namespace preshape
