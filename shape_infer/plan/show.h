#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shape_infer/plan/plan.h"
#include "shape_infer/support/json_fwd.h"

namespace preshape {

/// Reads a shape as people type it: "4x2048", "4,2048", "[4, 2048]", or "[]" for a scalar.
std::vector<int64_t> parse_shape(std::string_view text);

/// The plan for people: formulas, and bytes at `values`, or else at the traced sizes.
std::string plan_table(const Plan& plan, const std::optional<Bindings>& values = std::nullopt);

/// {"symbols", "boundaries"}: each tensor with its concrete shape, and its "bytes".
Json bound_plan_json(const Plan& plan, const Bindings& values);

}  // namespace preshape
