#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "pp/protocol/payload.h"
#include "pp/protocol/prime/compile_history.h"
#include "pp/protocol/report/record.h"
#include "pp/protocol/settings.h"

/// The facts that a host passes to the step machine, and the actions that it gets back.
namespace preshape {

/// One schedule on one rank.
struct Setup {
  /// For each stage, the rank in the group that holds it.
  std::vector<int64_t> stage_ranks;
  Settings settings;
  /// If there is no plan here or in `settings`, each boundary is predicted.
  std::optional<Plan> plan;
  /// The schedule's name, which must be the same on all ranks.
  std::string schedule;
  /// An error that only this rank knows of. Every rank then throws it from the first step.
  std::string error;
  /// Why the host cannot move this rank's tensors. All ranks then use the warm-up round.
  std::string obstacle;
  /// Whether the trainer's warm-up round fixes the shapes for all later steps, as PyTorch's does.
  bool rigid_round = true;
  /// Whether the schedule may wait for a header before it posts a receive, with no deadlock.
  bool allows_headers = true;
  /// Whether a stage on this rank is compiled. All stages then track the sizes that vary.
  bool compiles = false;
  /// How long the process group waits for a peer.
  double timeout_seconds = 600;
  /// In a rehearsal: the only stage in this process, whatever `stage_ranks` says.
  std::optional<int64_t> rehearsed_stage;
  /// Whether the trainer reads each microbatch only when it runs it, as Megatron does. Microbatches
  /// are then forecast one by one, from StepMachine::give(), and no stage is traced. Such a trainer
  /// would otherwise wait for a header before each receive, so whatever is in doubt gets a header.
  bool late_inputs = false;
};

/// What all ranks of a schedule have agreed on in their handshake.
struct AgreedConfig {
  StepMode mode = StepMode::kStock;
  bool strict = false;
  bool fixed_shapes = false;
  bool allows_headers = true;
  bool compiles = false;

  /// Whether the machine forecasts the steps. Otherwise they are left to the trainer.
  bool forecasts() const { return mode == StepMode::kPlanned || mode == StepMode::kShadow; }
};

/// One of this rank's stages in one step.
struct StageStep {
  int64_t index = 0;
  /// The trainer's arguments for each microbatch, or one item if they are alike for all.
  std::vector<StageInputs> given;
  /// A hash of the settings that the host can read at no cost, such as autocast. For a new value
  /// the machine asks for the stage's cache key again.
  int64_t condition = 0;
  /// The outputs that the trainer has declared.
  std::optional<Signature> declared;
  /// In shadow mode: the outputs that PyTorch is set up for, unless it is about to probe.
  std::optional<Signature> stock_outputs;
  /// The host keeps this for as long as the stage's module lives.
  std::shared_ptr<CompileHistory> history = std::make_shared<CompileHistory>();
  /// Whether the stage's first call is slow, as it is on a GPU or under torch.compile.
  bool slow_at_first = false;
  bool compiled = false;
  /// Whether it has parameters that will take their sizes from its first inputs.
  bool lazy = false;
  /// The types of the tensors that the trainer gave as `prime_inputs`.
  std::optional<Signature> sample;

  const StageInputs& given_for(int64_t microbatch) const {
    return given.at(given.size() == 1 ? 0 : microbatch);
  }
};

struct Step {
  bool training = true;
  int64_t microbatches = 1;
  /// This rank's stages, in rising order.
  std::vector<StageStep> stages;
  /// Whether the step is being captured in a CUDA graph, to be replayed without the host.
  bool captured = false;
  /// Whether this rank would make the stock trainer run its probe before this step.
  bool stock_probes = false;
  /// The answer that the trainer got, if it has asked whether a probe is still to come.
  std::optional<bool> told_probe;
  /// Why the host could not undo a priming run on this rank. No stage of the job is then primed.
  std::string prime_obstacle;
  /// For Setup::late_inputs: why the host should not move this step's tensors. A steady step has no
  /// vote, so the first stage's rank decides: if it has an obstacle, all ranks leave the step to
  /// the trainer. The step is then over once Goal::kReady is reached, and carries() is false.
  std::string obstacle;
};

namespace action {

/// Nothing can be done until a message comes from `rank`.
struct Wait {
  int64_t rank = 0;
  const char* what = "";
  /// The local stage that waits, if the message depends on all the stages before it.
  std::optional<int64_t> stage;
};
/// Take the stage's cache key, and call Forecaster::described().
struct Describe {
  int64_t stage = 0;
};
/// Start a trace. Give its result to the stage's TraceScheduler, now or under a later Collect.
struct Trace {
  int64_t stage = 0;
  StageInputs call;
  /// For each tensor of `call`, the dimensions to trace as symbols.
  Shapes symbolic;
  /// The microbatch whose arguments these are, and what it receives.
  int64_t microbatch = 0;
  Payload received;
  /// Whether the steps go on beside it, so that it should yield the CPU to them.
  bool background = false;
};
/// Wait at most this long for the stage's trace.
struct Collect {
  int64_t stage = 0;
  double seconds = 0;
};
/// Connect the process group's links. All ranks get this at the same point.
struct Connect {};
/// Exchange `text` with the ranks that hold the same stages, and pass all the texts, this one
/// included, to PrimePolicy::compared().
struct Compare {
  std::string text;
};
/// What to tell the compiler while a stage runs or is primed, in a step that may compile.
struct CompileHint {
  int64_t stage = 0;
  /// For each microbatch, the sizes to compile as dynamic.
  std::vector<Sizes> dynamic;
  /// Whether to report the integers that the stage receives to DynamicDims::saw_ranges().
  bool reads_ranges = false;
};
/// Run the stage's forward once, and call PrimePolicy::primed().
struct Prime {
  int64_t stage = 0;
  /// The microbatch whose arguments it takes.
  int64_t microbatch = 0;
  /// What it receives. If this is absent, an earlier stage has failed, and so must this one.
  std::optional<Payload> received;
  /// For each received tensor, a valid value to fill it with if it holds integers.
  std::vector<int64_t> integers;
  /// Whether to use the trainer's `prime_inputs` in place of invented tensors.
  bool uses_sample = false;
  /// Whether the run takes the place of the stock trainer's probe.
  bool replaces_probe = false;
  /// Whether the user has vouched for it with PRESHAPE_PRIME=1.
  bool forced = false;
  /// Whether the ranks that hold the same stage run it too. Otherwise it must not communicate.
  bool with_replicas = true;
  /// Whether to restore the stages' state afterwards. A trainer that expects a probe does its own.
  bool restores = true;
};
/// Run the backward passes of the Prime actions since the last FinishPriming, and clean up. A host
/// that can restore the stages' state then calls PrimePolicy::examined().
struct FinishPriming {};
/// Restore what those runs have changed.
struct Restore {};

}  // namespace action

using Action = std::variant<action::Wait, action::Describe, action::Trace, action::Collect,
                            action::Connect, action::Compare, action::CompileHint, action::Prime,
                            action::FinishPriming, action::Restore>;

/// What holds for all of a rank's stages in the current step.
struct StepContext {
  AgreedConfig config;
  bool training = true;
  int64_t microbatches = 1;
  /// Whether it is the schedule's first training step or its first evaluation step.
  bool opening = false;
  bool captured = false;
  /// From bind(): the shapes of stage 0's tensors, for each microbatch or one item for all.
  std::optional<std::vector<Shapes>> bound;
  /// Whether the stages are primed in this step.
  bool primes = false;
  /// Whether a forecast is worth a trace, because the next stage can then compile sooner.
  bool needs_forecasts = false;
  /// When the step stops waiting for traces, as seconds_now() counts.
  double deadline = 0;

  /// Whether the stages keep track of their inputs for priming or for the compiler.
  bool tracks_inputs() const {
    return config.mode == StepMode::kPlanned && (primes || config.compiles);
  }
};

}  // namespace preshape
