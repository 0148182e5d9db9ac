#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "pp/tensors.h"

namespace preshape::pp {

struct StageTracer;

/// At first, each module of an exported model is in the mode that it was exported in.
enum class Mode : uint8_t { kAsExported, kTraining, kEvaluation };

/// One rank's part of a model. pp/archive_stage.h and pp/script_stage.h make one; for any other
/// callable, fill in `forward`, the tensors and `plan`.
struct Stage {
  /// Takes what the stage before returned, and the microbatch's inputs on this rank.
  std::function<Tensors(const Tensors& received, const Tensors& inputs)> forward;
  /// By the names that the plan uses for tied parameters. The trainer updates them in place.
  std::map<std::string, at::Tensor> parameters;
  /// What `forward` may change, and the warm-up round must therefore restore.
  Tensors buffers;
  /// The whole pipeline's plan. Without one, PRESHAPE_PLAN is used, and else the outputs are
  /// inferred, or learnt as the stage runs.
  std::optional<Plan> plan;
  /// Set by script_stage.
  std::shared_ptr<StageTracer> tracer;

  /// How many of its first calls are slow on any device. On an accelerator, at least one is.
  int slow_calls = 0;
  /// Whether `forward` changes nothing but `buffers`. Otherwise it is primed at most once, and only
  /// where the warm-up round would have run it, or under PRESHAPE_PRIME=1.
  bool repeatable = false;

  /// Set by archive_stage: switches `forward`, in all copies of the stage, and returns the old
  /// mode.
  std::function<Mode(Mode)> set_mode;
  /// Switch dropout and batch norm. They warn if the export has lost what the mode needs, and throw
  /// Error without `set_mode`.
  void train(bool on = true) const;
  void eval() const { train(false); }
};

struct Microbatch {
  /// May be empty on a rank whose stage takes no input of the model.
  Tensors inputs;
  /// Needed on the last rank, for training.
  at::Tensor target;
};

}  // namespace preshape::pp
