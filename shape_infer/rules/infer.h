#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shape_infer/graph/graph.h"

namespace preshape {

struct InferOptions {
  /// Ignore the types recorded for intermediate values, and fail on an operator with no rule.
  bool rules_only = false;
};

struct Inference {
  /// One for each of the model's graph.values. Sizes that depend on data hold hintless symbols.
  std::vector<Type> types;
  /// The model's facts, and every condition that a rule had to assume. Those on hintless
  /// symbols are PyTorch's to check as the model runs.
  Facts facts;
  /// For each hintless symbol, the index of the node that produced it.
  std::map<std::string, uint32_t> origins;
  /// For each node, an estimate of its floating-point operations at the traced sizes.
  std::vector<double> costs;
  /// For each value that needs a gradient only because an in-place operator wrote to it or to an
  /// alias, the index of that node. `types` has the state after it.
  std::map<uint32_t, uint32_t> requires_grad_after;
};

/// Throws Error, with the module, source line and shapes, where PyTorch would reject an operator.
Inference infer(const Model& model, const InferOptions& options = {});

}  // namespace preshape
