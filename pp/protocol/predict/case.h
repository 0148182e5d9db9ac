#pragma once

#include <optional>
#include <string>

#include "pp/protocol/payload.h"

namespace preshape {

/// A stage's outputs as formulas in the sizes of its inputs, from one trace or one fit.
struct Case {
  /// The StageInputs::context for which it holds.
  std::string context;
  /// A plan of two stages, of which this stage is the first.
  Plan plan;
  /// Payload::nesting of the outputs.
  std::string nesting;
  /// The sizes that the stage's modules are called with, where they are not constant.
  std::vector<Expr> inner;

  /// Returns nullopt if the case does not cover these inputs.
  std::optional<Payload> outputs(const StageInputs& inputs) const;
};

void to_json(Json& json, const Case& traced);
void from_json(const Json& json, Case& traced);

/// Builds a case from a tracer's findings: {"inputs": one list of sizes for each tensor of
/// `inputs`, "outputs": tensors, "ranges": {symbol: [min, max]}, "conditions": texts}, and
/// optionally "nesting" and "inner". Throws Error if they cannot be read, or do not cover `inputs`.
Case make_case(const StageInputs& inputs, const Json& findings);

}  // namespace preshape
