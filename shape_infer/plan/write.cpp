// A plan as JSON. docs/formats.md describes the format.
#include "shape_infer/plan/json.h"
#include "shape_infer/support/json.h"

namespace preshape {

PRESHAPE_JSON_FIELDS(Sharding, mesh_names, mesh_shape, placements)
PRESHAPE_JSON_FIELDS(PlanStage, first_module, parameters)
PRESHAPE_JSON_FIELDS(TiedParameter, names, stages)

static void to_json(Json& json, const Expr& size) {
  json = size.constant() ? Json(size.offset()) : Json(size.str());
}

static void to_json(Json& json, const Condition& condition) { json = condition.str(); }

template <typename Size>
static Json tensor_json(const BasicTensor<Size>& tensor) {
  Json json = {{"name", tensor.name},
               {"shape", tensor.shape},
               {"dtype", dtype_name(tensor.dtype)},
               {"requires_grad", tensor.requires_grad},
               {"gradient", tensor.gradient}};
  if (tensor.sharding) json["sharding"] = *tensor.sharding;
  return json;
}

void to_json(Json& json, const BoundTensor& tensor) { json = tensor_json(tensor); }
void to_json(Json& json, const TensorSpec& tensor) { json = tensor_json(tensor); }

static void to_json(Json& json, const PlanInput& input) {
  json = input.tensor;
  json["stage"] = input.stage;
}

static void to_json(Json& json, const PlanSymbol& symbol) {
  json["name"] = symbol.name;
  if (symbol.range.min) json["min"] = *symbol.range.min;
  if (symbol.range.max) json["max"] = *symbol.range.max;
  if (symbol.hint) json["hint"] = *symbol.hint;
}

void to_json(Json& json, const Plan& plan) {
  json = {{"format", kPlanFormat},         {"version", kPlanVersion},       {"model", plan.model},
          {"symbols", plan.symbols},       {"conditions", plan.conditions}, {"inputs", plan.inputs},
          {"boundaries", plan.boundaries}, {"stages", plan.stages},         {"tied", plan.tied}};
}

std::string plan_text(const Plan& plan) { return pretty(plan); }

}  // namespace preshape
