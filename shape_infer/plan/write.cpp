// A plan as JSON. docs/formats.md describes the format.
#include "shape_infer/plan/plan.h"

namespace preshape {
namespace {

Json size_json(const Expr& size) {
  return size.constant() ? Json(size.offset()) : Json(size.str());
}

template <typename Size>
Json tensor_json(const BasicTensor<Size>& tensor) {
  Json::Array shape;
  for (const Size& size : tensor.shape) shape.push_back(size_json(size));
  Json json;
  json.set("name", tensor.name).set("shape", std::move(shape));
  json.set("dtype", dtype_name(tensor.dtype));
  json.set("requires_grad", tensor.requires_grad).set("gradient", tensor.gradient);
  if (const auto& sharding = tensor.sharding) {
    json.set("sharding", Json()
                             .set("mesh_names", Json::array_of(sharding->mesh_names))
                             .set("mesh_shape", Json::array_of(sharding->mesh_shape))
                             .set("placements", Json::array_of(sharding->placements)));
  }
  return json;
}

Json item_json(const TensorSpec& tensor) { return tensor_json(tensor); }
Json item_json(const Condition& condition) { return condition.str(); }
Json item_json(const PlanInput& input) {
  return tensor_json(input.tensor).set("stage", input.stage);
}

Json item_json(const PlanSymbol& symbol) {
  Json json;
  json.set("name", symbol.name);
  if (symbol.range.min) json.set("min", *symbol.range.min);
  if (symbol.range.max) json.set("max", *symbol.range.max);
  if (symbol.hint) json.set("hint", *symbol.hint);
  return json;
}

Json item_json(const PlanStage& stage) {
  return Json().set("first_module", stage.first_module).set("parameters", stage.parameters);
}

Json item_json(const TiedParameter& tied) {
  return Json().set("names", Json::array_of(tied.names)).set("stages", Json::array_of(tied.stages));
}

template <typename Item>
Json item_json(const std::vector<Item>& items) {
  Json::Array array;
  for (const Item& item : items) array.push_back(item_json(item));
  return array;
}

}  // namespace

Json to_json(const BoundTensor& tensor) { return tensor_json(tensor); }
Json to_json(const TensorSpec& tensor) { return tensor_json(tensor); }

Json to_json(const Plan& plan) {
  Json json;
  json.set("format", kPlanFormat).set("version", kPlanVersion).set("model", plan.model);
  json.set("symbols", item_json(plan.symbols)).set("conditions", item_json(plan.conditions));
  json.set("inputs", item_json(plan.inputs)).set("boundaries", item_json(plan.boundaries));
  json.set("stages", item_json(plan.stages)).set("tied", item_json(plan.tied));
  return json;
}

}  // namespace preshape
