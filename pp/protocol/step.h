#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "pp/protocol/payload.h"
#include "pp/protocol/settings.h"
#include "pp/protocol/warmth.h"

/// What an executor tells the step machine, and what it is asked to do.
namespace preshape {

/// One schedule on one rank.
struct Setup {
  /// For each stage, the rank in the group that holds it.
  std::vector<int64_t> stage_ranks;
  Settings settings;
  /// With neither this nor settings.plan, each boundary is predicted.
  std::optional<Plan> plan;
  /// The schedule's name, which must be the same on all ranks.
  std::string schedule;
  /// Something wrong on this rank alone. Every rank then throws it from the first step.
  std::string error;
  /// Why the executor cannot carry this rank's tensors. All ranks then use the warm-up round.
  std::string obstacle;
  /// Whether the warm-up round fixes the shapes for good, as PyTorch's does.
  bool rigid_round = true;
  /// Whether a stage here is worth priming, so that the stages before it wait for their traces.
  bool primes = false;
  /// Whether a stage here is compiled, so that all stages keep track of the sizes that vary.
  bool compiles = false;
  /// Whether the job has no ranks beyond this pipeline's.
  bool whole_job = true;
  /// How long the process group waits for a peer.
  double timeout_seconds = 600;
  /// In a rehearsal: the one stage that is here, whatever `stage_ranks` says.
  std::optional<int64_t> alone;
};

/// One of this rank's stages in one step.
struct StageStep {
  int64_t index = 0;
  /// What the trainer hands to the stage, for each microbatch; or one item for all of them.
  std::vector<StageInputs> given;
  /// Names what the executor can see of the stage at no cost, such as autocast. A value that is new
  /// makes the machine ask for the stage's key.
  int64_t condition = 0;
  /// The outputs that the trainer has declared.
  std::optional<Signature> declared;
  /// In shadow mode: the outputs that PyTorch is set up for, unless it is about to probe.
  std::optional<Signature> stock_outputs;
  /// The same object for as long as the stage's module lives. Without one it is not primed.
  std::shared_ptr<Warmth> warmth;
  /// Whether PRESHAPE_PRIME asks for it to be primed, and whether a new shape compiles it again.
  bool slow_at_first = false;
  bool compiled = false;
  /// Whether stock PyTorch would run the stage an extra time before this step.
  bool stock_probes = false;
  /// Whether the trainer gave valid inputs to prime it with.
  bool has_sample = false;
};

struct Step {
  bool training = true;
  int64_t microbatches = 1;
  /// This rank's stages, in rising order.
  std::vector<StageStep> stages;
  /// Whether its work on the device is recorded in a graph, to be replayed without the host.
  bool captured = false;
};

struct TraceRequest {
  int64_t stage = 0;
  StageInputs call;
  /// For each tensor of `call`, the dimensions to trace as symbols.
  Shapes symbolic;
  /// The microbatch whose arguments these are, and what it receives.
  int64_t microbatch = 0;
  Payload received;
  /// Whether the findings must say what the forward changes.
  bool effects = false;
};

/// One priming run.
struct Rehearsal {
  int64_t stage = 0;
  /// The microbatch whose arguments it takes.
  int64_t microbatch = 0;
  /// Whether it must run without the ranks that share the stage, which may have no reason to prime.
  bool alone = false;
  Payload received;
  /// For each received tensor that holds integers, a value that is known to be valid.
  std::vector<int64_t> values;
};

/// How a stage that may compile is to run in this step, in priming and for real.
struct Cue {
  int64_t stage = 0;
  /// For each microbatch, the sizes to compile as dynamic.
  std::vector<Sizes> dynamic;
  /// Whether to tell Preparer::saw_ranges() of any integers that it receives.
  bool reads_ranges = false;
};

namespace action {

/// Nothing can be done until a message comes.
struct Wait {
  int64_t rank = 0;
  const char* what = "";
  /// The stage whose forecast it is, if it is one.
  std::optional<int64_t> stage;
};
/// Call described().
struct Describe {
  int64_t stage = 0;
};
/// Start a trace. Call traced() or trace_failed() now, or under a later Collect.
struct Trace {
  TraceRequest request;
};
/// Wait at most this long for the stage's trace.
struct Collect {
  int64_t stage = 0;
  double seconds = 0;
};
/// Set up the tensors' links. All ranks get this at the same point.
struct Connect {};
/// All ranks get this in the opening steps, so that ranks which share a stage can decide together.
/// Later it comes only with a new kind of shape.
struct Prime {
  bool opening = false;
  std::vector<Cue> cues;
  std::vector<Rehearsal> rehearsals;
};

}  // namespace action

using Action = std::variant<action::Wait, action::Describe, action::Trace, action::Collect,
                            action::Connect, action::Prime>;

}  // namespace preshape
