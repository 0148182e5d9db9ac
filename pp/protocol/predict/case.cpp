#include "pp/protocol/predict/case.h"

#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"

namespace preshape {
namespace {

Expr size_from_json(const Json& size) {
  return size.is_string() ? Expr::parse(size.get<std::string>()) : Expr(size.get<int64_t>());
}

void read_optional_fields(const Json& json, Case& traced) {
  get_if_present(json, "nesting", traced.nesting);
  for (const Json& size : json.value("inner", Json::array_t())) {
    try {
      traced.inner.push_back(size_from_json(size));
    } catch (const Error& error) {
      log::debug(error.what());  // That size is only compiled a second time.
    }
  }
}

}  // namespace

std::optional<Payload> Case::outputs(const StageInputs& inputs) const {
  if (context != inputs.context || plan.inputs.size() != inputs.tensors.size()) return std::nullopt;
  Shapes shapes;
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    const TensorSpec& spec = plan.inputs[i].tensor;
    const BoundTensor& given = inputs.tensors[i];
    if (spec.name != given.name || spec.dtype != given.dtype ||
        spec.requires_grad != given.requires_grad || spec.sharding != given.sharding) {
      return std::nullopt;
    }
    shapes.push_back(given.shape);
  }
  const std::optional<Bindings> values = plan.try_bind(shapes);
  if (!values) return std::nullopt;
  try {
    return Payload{plan.evaluate(0, *values), nesting};
  } catch (const Error&) {
    return std::nullopt;  // A fitted formula can be negative far from its samples.
  }
}

void to_json(Json& json, const Case& traced) {
  json = {{"context", traced.context}, {"plan", traced.plan}};
  if (!traced.nesting.empty()) json["nesting"] = traced.nesting;
  for (const Expr& size : traced.inner) json["inner"].push_back(size.str());
}

void from_json(const Json& json, Case& traced) {
  traced = {json.at("context").get<std::string>(), json.at("plan").get<Plan>()};
  if (traced.plan.boundaries.size() != 1) throw Error("a stage's case must have one boundary");
  read_optional_fields(json, traced);
}

Case make_case(const StageInputs& inputs, const Json& findings) {
  Plan plan;
  plan.stages.resize(2);
  for (size_t i = 0; i < inputs.tensors.size(); ++i) {
    const BoundTensor& given = inputs.tensors[i];
    TensorSpec spec{given.name, {}, given.dtype, given.requires_grad, false, given.sharding};
    for (const Json& size : findings.at("inputs").at(i)) {
      spec.shape.push_back(size_from_json(size));
      if (const auto name = spec.shape.back().as_symbol()) {
        const Json& bounds = findings.at("ranges").at(std::string(*name));
        using Bound = std::optional<int64_t>;
        plan.symbols.push_back({std::string(*name),
                                {bounds.at(0).get<Bound>(), bounds.at(1).get<Bound>()},
                                given.shape.at(spec.shape.size() - 1)});
      }
    }
    plan.inputs.push_back({std::move(spec)});
  }
  for (const Json& text : findings.at("conditions")) {
    plan.conditions.push_back(Condition::parse(text.get<std::string>()));
  }
  plan.boundaries = {findings.at("outputs").get<std::vector<TensorSpec>>()};
  for (TensorSpec& output : plan.boundaries[0]) output.gradient = output.requires_grad;
  // Later runs will read this text, so it is validated in the same way here.
  Case traced = Json(Case{inputs.context, std::move(plan)}).get<Case>();
  read_optional_fields(findings, traced);
  if (!traced.outputs(inputs)) {
    throw Error("the trace's conditions exclude the sizes that were traced");
  }
  return traced;
}

}  // namespace preshape
