#include "pp/protocol/case.h"

#include "shape_infer/support/error.h"
#include "shape_infer/support/log.h"

namespace preshape {
namespace {

Expr size_from_json(const Json& size) {
  return size.is_integer() ? Expr(size.integer()) : Expr::parse(size.string());
}

std::optional<int64_t> bound_from_json(const Json& bound) {
  return bound.is_null() ? std::nullopt : std::optional(bound.integer());
}

void read_optional_fields(const Json& json, Case& traced) {
  if (const Json* nesting = json.find("nesting")) traced.nesting = nesting->string();
  if (const Json* effects = json.find("effects")) traced.effects = effects->string();
  if (const Json* later = json.find("later")) traced.later = later->boolean();
  if (const Json* flag = json.find("communicates")) traced.communicates = flag->boolean();
  if (const Json* inner = json.find("inner")) {
    for (const Json& size : inner->array()) {
      try {
        traced.inner.push_back(size_from_json(size));
      } catch (const Error& error) {
        log::debug(error.what());  // That size is only compiled a second time.
      }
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

Json to_json(const Case& traced) {
  Json json = Json::Object{{"context", traced.context}, {"plan", to_json(traced.plan)}};
  if (!traced.nesting.empty()) json.set("nesting", traced.nesting);
  if (traced.effects) json.set("effects", *traced.effects);
  if (traced.later) json.set("later", true);
  if (traced.communicates) json.set("communicates", true);
  Json::Array inner;
  for (const Expr& size : traced.inner) inner.emplace_back(size.str());
  if (!inner.empty()) json.set("inner", std::move(inner));
  return json;
}

Case case_from_json(const Json& json) {
  Case traced{json.at("context").string(), plan_from_json(json.at("plan"))};
  if (traced.plan.boundaries.size() != 1) throw Error("a stage's case must have one boundary");
  read_optional_fields(json, traced);
  return traced;
}

Case make_case(const StageInputs& inputs, const Json& findings) {
  Plan plan;
  plan.stages.resize(2);
  for (size_t i = 0; i < inputs.tensors.size(); ++i) {
    const BoundTensor& given = inputs.tensors[i];
    TensorSpec spec{given.name, {}, given.dtype, given.requires_grad, false, given.sharding};
    for (const Json& size : findings.at("inputs").array().at(i).array()) {
      spec.shape.push_back(size_from_json(size));
      if (const auto name = spec.shape.back().as_symbol()) {
        const Json::Array& bounds = findings.at("ranges").at(*name).array();
        plan.symbols.push_back({std::string(*name),
                                {bound_from_json(bounds.at(0)), bound_from_json(bounds.at(1))},
                                given.shape.at(spec.shape.size() - 1)});
      }
    }
    plan.inputs.push_back({std::move(spec)});
  }
  for (const Json& text : findings.at("conditions").array()) {
    plan.conditions.push_back(Condition::parse(text.string()));
  }
  auto& outputs = plan.boundaries.emplace_back();
  for (const Json& tensor : findings.at("outputs").array()) {
    outputs.push_back(tensor_spec_from_json(tensor));
    outputs.back().gradient = outputs.back().requires_grad;
  }
  // Later runs will read this text, so it is validated in the same way here.
  Case traced = case_from_json(to_json(Case{inputs.context, std::move(plan)}));
  read_optional_fields(findings, traced);
  if (!traced.outputs(inputs)) {
    throw Error("the trace's conditions exclude the sizes that were traced");
  }
  return traced;
}

}  // namespace preshape
