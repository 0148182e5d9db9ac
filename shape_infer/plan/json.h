#pragma once

#include <string>
#include <string_view>

#include "shape_infer/plan/plan.h"
#include "shape_infer/support/json_fwd.h"

/// Plans as docs/formats.md describes them.
namespace preshape {

/// The text of a plan file. Equal plans give equal text.
std::string plan_text(const Plan& plan);
/// Validates everything. Throws Error, naming the field, and refuses a newer format version.
Plan parse_plan(std::string_view text);

void to_json(Json& json, const Plan& plan);
void from_json(const Json& json, Plan& plan);

/// {"name", "shape", "dtype", "requires_grad", "gradient"}, and "sharding" for a DTensor.
void to_json(Json& json, const BoundTensor& tensor);
void to_json(Json& json, const TensorSpec& tensor);
/// "name", "requires_grad" and "gradient" may be absent.
void from_json(const Json& json, BoundTensor& tensor);
void from_json(const Json& json, TensorSpec& tensor);

}  // namespace preshape
