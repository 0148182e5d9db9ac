#pragma once

#include <memory>

#include "pp/protocol/predict/stage_entry.h"
#include "pp/protocol/step.h"

namespace preshape {

struct TraceFailure {
  std::string reason;
  /// Whether an output's size depends on tensor values.
  bool value_dependent = false;
  /// Whether the cause lies outside the stage, as a signal does. Such a failure is never cached.
  bool external = false;
};

/// Runs the traces of one stage, one at a time, and adds their results to the stage's entry.
class TraceScheduler {
 public:
  TraceScheduler(int64_t stage, bool is_last, const StepContext& context)
      : stage_(stage), is_last_(is_last), context_(&context) {}

  void begin_step();
  /// The host's reason why the stage cannot be traced, if it knows one without trying.
  void set_obstacle(std::string reason) { obstacle_ = std::move(reason); }
  /// Why the stage cannot be traced on these inputs; empty if it may be.
  std::string obstacle(const StageEntry& entry, const StageInputs& inputs) const;
  /// Whether a trace with symbols has failed, so that only fixed sizes are worth tracing.
  bool needs_fixed_sizes() const { return fixed_sizes_; }
  /// The traces that this step has needed.
  int64_t count() const { return count_; }

  /// Once in each step, looks for the result of a trace that an earlier step left running.
  std::optional<Action> poll();
  /// Returns the next action towards a trace that covers `request`, or nullopt if there is one
  /// already or none can be had. The inputs are `real` if the stage has been called with them, and
  /// not only forecast. Throws Error if PRESHAPE_STRICT is set and the stage cannot be traced.
  std::optional<Action> require(const std::shared_ptr<StageEntry>& entry, action::Trace request,
                                bool real);
  /// Starts a trace on guessed inputs. Its result is held until settle_guess() confirms them.
  std::optional<Action> start_on_guess(const std::shared_ptr<StageEntry>& entry,
                                       action::Trace request);
  /// Takes each microbatch's forecast inputs, and returns whether a guess was right.
  bool settle_guess(const std::vector<StageInputs>& inputs);
  /// Takes the inputs that the step really had. A failure is cached only for such inputs.
  void saw(const std::vector<StageInputs>& inputs);

  /// The host calls one of these with the result. `findings` are what make_case() takes.
  void traced(const Json& findings);
  void failed(TraceFailure failure);

 private:
  struct Attempt {
    action::Trace request;
    std::shared_ptr<StageEntry> entry;
    bool real = false;
    bool guessed = false;
    bool awaited = false;
    std::optional<TraceFailure> failure;
    std::shared_ptr<const Json> findings;

    StageInputs inputs() const { return entry->canonical(request.call); }
  };

  void accept_failure();

  int64_t stage_;
  bool is_last_;
  const StepContext* context_;
  std::optional<Attempt> attempt_;
  std::string obstacle_;
  /// After a few external failures, this run starts no further trace.
  std::vector<std::string> external_failures_;
  bool fixed_sizes_ = false;
  bool polled_ = false;
  int64_t count_ = 0;
};

}  // namespace preshape
