#include "pp/protocol/entry.h"

#include <algorithm>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr size_t kMaxCases = 512;

std::optional<Bindings> match(const Case& traced, const Call& call) {
  const auto& inputs = traced.plan.inputs;
  if (traced.context != call.context || inputs.size() != call.tensors.size()) return std::nullopt;
  std::vector<std::vector<int64_t>> shapes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorSpec& spec = inputs[i].tensor;
    const BoundTensor& given = call.tensors[i];
    if (spec.name != given.name || spec.dtype != given.dtype ||
        spec.requires_grad != given.requires_grad || spec.sharding != given.sharding) {
      return std::nullopt;
    }
    shapes.push_back(given.shape);
  }
  return traced.plan.try_bind(shapes);
}

Expr size_from_json(const Json& size) {
  return size.is_integer() ? Expr(size.integer()) : Expr::parse(size.string());
}

std::optional<int64_t> bound_from_json(const Json& bound) {
  return bound.is_null() ? std::nullopt : std::optional(bound.integer());
}

}  // namespace

Json to_json(const Signature& signature) {
  Json::Array tensors;
  for (const BoundTensor& tensor : signature) tensors.push_back(to_json(tensor));
  return tensors;
}

Signature signature_from_json(const Json& json) {
  Signature signature;
  for (const Json& tensor : json.array()) signature.push_back(bound_tensor_from_json(tensor));
  return signature;
}

Json to_json(const Call& call) {
  return Json::Object{{"tensors", to_json(call.tensors)}, {"context", call.context}};
}

Call call_from_json(const Json& json) {
  return {signature_from_json(json.at("tensors")), json.at("context").string()};
}

Json to_json(const Case& traced) {
  return Json::Object{{"context", traced.context}, {"plan", to_json(traced.plan)}};
}

Case case_from_json(const Json& json) {
  Case traced{json.at("context").string(), plan_from_json(json.at("plan"))};
  if (traced.plan.boundaries.size() != 1) throw Error("a stage's case must have one boundary");
  return traced;
}

Case make_case(const Call& call, const Json& findings) {
  Plan plan;
  plan.stages.resize(2);
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    const BoundTensor& given = call.tensors[i];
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
  // Peers will read this text, so it is validated in the same way here.
  Case traced = case_from_json(to_json(Case{call.context, std::move(plan)}));
  if (!match(traced, call))
    throw Error("the trace's conditions exclude the sizes that were traced");
  return traced;
}

const Case* Entry::find(const Call& call) const {
  const auto found = std::find_if(cases_.rbegin(), cases_.rend(),
                                  [&](const Case& traced) { return match(traced, call); });
  return found == cases_.rend() ? nullptr : &*found;
}

std::optional<Signature> Entry::outputs(const Call& call) const {
  const Case* traced = find(call);
  if (traced == nullptr) return std::nullopt;
  return traced->plan.evaluate(0, *match(*traced, call));
}

std::vector<std::vector<int64_t>> Entry::varying(const Call& call) const {
  std::vector<std::vector<int64_t>> dimensions(call.tensors.size());
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    const std::vector<int64_t>& shape = call.tensors[i].shape;
    for (size_t d = 0; d < shape.size(); ++d) {
      const auto differs = [&](const Case& traced) {
        const auto& inputs = traced.plan.inputs;
        return inputs.size() == call.tensors.size() &&
               inputs[i].tensor.shape.size() == shape.size() &&
               inputs[i].tensor.shape[d].constant() != shape[d];
      };
      // PyTorch's tracer treats sizes 0 and 1 as constants.
      if (shape[d] > 1 && std::ranges::any_of(cases_, differs)) {
        dimensions[i].push_back(static_cast<int64_t>(d));
      }
    }
  }
  return dimensions;
}

bool Entry::add(Case traced) {
  std::string id = digest(to_json(traced).dump());
  if (std::ranges::count(digests_, id) > 0) return false;
  digests_.push_back(std::move(id));
  cases_.push_back(std::move(traced));
  return true;
}

void Entry::trim() {
  if (cases_.size() <= kMaxCases) return;
  cases_.erase(cases_.begin(), cases_.end() - kMaxCases);
  digests_.erase(digests_.begin(), digests_.end() - kMaxCases);
}

Json to_json(const Entry& entry) {
  Json::Array cases;
  for (const Case& traced : entry.cases()) cases.push_back(to_json(traced));
  return cases;
}

Entry entry_from_json(const Json& json) {
  Entry entry;
  for (const Json& traced : json.array()) entry.add(case_from_json(traced));
  return entry;
}

}  // namespace preshape
