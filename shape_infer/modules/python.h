#pragma once

#include <map>
#include <set>
#include <string>

#include "shape_infer/modules/modes.h"
#include "shape_infer/modules/outline.h"

namespace preshape {

/// One module of a stage. Modules that only hold others, such as lists, have none.
struct PythonModule {
  /// The traced class, without its package.
  std::string name;
  /// An expression that makes a layer of torch.nn with no memory, where one does just what was
  /// traced. Otherwise `source` defines `forward`, in the same text for identical modules.
  std::string constructor;
  std::string source;
  bool training = true;
};

/// A stage as Python code, which may use `torch`, `math`, `_operator`, `spread`, `min` and `max`.
struct PythonStage {
  /// By name. The stage's own, "", defines `_run`, which takes the received tensors.
  std::map<std::string, PythonModule> modules;
  /// What the code calls, as it spells them.
  std::set<std::string> operators;
};

/// Text from the model reaches the code only as literals, or as names that have been checked.
PythonStage python_stage(const Flow& flow, const Segment& stage, const Modes& modes);

std::string python_literal(const Argument& argument);

}  // namespace preshape
