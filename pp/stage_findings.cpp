#include "pp/stage_findings.h"

#include <algorithm>

#include "shape_infer/cut/partition.h"
#include "shape_infer/cut/planner.h"
#include "shape_infer/rules/infer.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

void add_outputs(const std::vector<Argument>& results, const Inference& inference,
                 std::vector<TensorSpec>& outputs) {
  for (const Argument& result : results) {
    if (const auto* list = std::get_if<Argument::List>(&result.value)) {
      add_outputs(*list, inference, outputs);
      continue;
    }
    const auto* id = std::get_if<ValueId>(&result.value);
    const auto* type = id ? std::get_if<TensorType>(&inference.types[id->index]) : nullptr;
    if (type == nullptr)
      throw Error(cat("output ", outputs.size(), " is no tensor of a known type"));
    TensorSpec spec{cat("output_", outputs.size()), {}, type->dtype, type->requires_grad};
    for (const Expr& size : type->shape) {
      std::set<std::string> symbols;
      spec.shape.emplace_back(inference.facts.simplify(size)).collect_symbols(symbols);
      if (std::ranges::any_of(symbols,
                              [&](const auto& s) { return inference.origins.contains(s); })) {
        throw ValueDependent(
            cat("the size of output ", outputs.size(), " depends on tensor values"));
      }
    }
    outputs.push_back(std::move(spec));
  }
}

}  // namespace

Json infer_findings(const action::Trace& request, const std::string& device,
                    const std::function<Model(std::vector<TensorType>)>& read) {
  std::vector<TensorType> types;
  Json inputs = Json::array();
  Bindings hints;
  for (const BoundTensor& tensor : request.call.tensors) {
    Shape shape(tensor.shape.begin(), tensor.shape.end());
    Json sizes = tensor.shape;
    for (const int64_t dim : request.symbolic.at(types.size())) {
      const std::string name = size_symbol(types.size(), dim);
      hints[name] = tensor.shape.at(dim);
      shape[dim] = Expr::symbol(name);
      sizes[dim] = name;
    }
    types.push_back({std::move(shape), tensor.dtype, tensor.requires_grad, device});
    inputs.emplace_back(std::move(sizes));
  }
  Model model = read(std::move(types));
  for (const auto& [name, hint] : hints) {
    model.facts.declare(name, {std::min<int64_t>(hint, 1), std::nullopt}, hint);
  }
  const Inference inference = infer(model);

  Plan known;
  add_facts(inference.facts, known);
  Json ranges = Json::object();
  for (const PlanSymbol& symbol : known.symbols) {
    ranges[symbol.name] = Json::array({symbol.range.min, symbol.range.max});
  }
  Json conditions = Json::array();
  for (const Condition& condition : known.conditions) conditions.emplace_back(condition.str());
  std::vector<TensorSpec> outputs;
  add_outputs(model.graph.outputs, inference, outputs);
  return {{"inputs", inputs}, {"outputs", outputs}, {"ranges", ranges}, {"conditions", conditions}};
}

}  // namespace preshape::pp
