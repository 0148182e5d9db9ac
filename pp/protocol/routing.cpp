#include "pp/protocol/routing.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

std::string describe_all(const std::vector<TensorSpec>& tensors) {
  std::vector<std::string> texts;
  texts.reserve(tensors.size());
  for (const TensorSpec& tensor : tensors) {
    texts.push_back(cat(printable(tensor.name), ' ', dtype_name(tensor.dtype), ' ',
                        shape_text(tensor.shape), tensor.gradient ? " with gradient" : ""));
  }
  return join(texts);
}

void require(Plan& plan, const Condition& condition) {
  std::set<std::string> symbols;
  condition.collect_symbols(symbols);
  const bool trivial =
      condition.kind == Condition::Kind::kEqual && condition.left.same(condition.right);
  const auto repeats = [&](const Condition& other) { return other.str() == condition.str(); };
  if (!symbols.empty() && !trivial && std::ranges::none_of(plan.conditions, repeats)) {
    plan.conditions.push_back(condition);
  }
}

/// Adds an input of `stage` to the plan, with symbols of its own, and returns its shape.
std::vector<Expr> add_input(Plan& plan, const Plan& part, TensorSpec tensor, int64_t stage) {
  std::string stem = stage == 0 ? tensor.name : cat("stage", stage, '_', tensor.name);
  std::ranges::replace_if(stem, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  for (Expr& size : tensor.shape) {
    const auto name = size.as_symbol();
    if (!name) continue;
    PlanSymbol symbol = *std::ranges::find(part.symbols, *name, &PlanSymbol::name);
    symbol.name = cat(stem, "_dim", &size - tensor.shape.data());
    while (std::ranges::count(plan.symbols, symbol.name, &PlanSymbol::name) > 0) symbol.name += '_';
    size = Expr::symbol(symbol.name);
    plan.symbols.push_back(std::move(symbol));
  }
  plan.inputs.push_back({tensor, stage});
  return tensor.shape;
}

}  // namespace

Call full_call(const Signature& received, const Call& given, bool training) {
  Call call{received, given.context};
  for (BoundTensor& tensor : call.tensors) {
    tensor.name.clear();
    tensor.requires_grad = training && tensor.gradient;
    tensor.gradient = false;
  }
  call.tensors.insert(call.tensors.end(), given.tensors.begin(), given.tensors.end());
  return call;
}

Route follow(const Plan& plan, const std::vector<const Call*>& given) {
  std::vector<std::vector<int64_t>> shapes;
  std::map<int64_t, size_t> positions;
  for (const PlanInput& input : plan.inputs) {
    const Signature& tensors = given.at(input.stage)->tensors;
    auto found = std::ranges::find(tensors, input.tensor.name, &BoundTensor::name);
    const size_t position = positions[input.stage]++;
    if (found == tensors.end()) {
      if (position >= tensors.size()) {
        throw Error(cat("the plan needs the input ", printable(input.tensor.name), ", which stage ",
                        input.stage, " was not given"));
      }
      found = tensors.begin() + static_cast<ptrdiff_t>(position);
    }
    shapes.push_back(found->shape);
  }
  const Bindings values = plan.bind(shapes);
  Route route;
  for (size_t i = 0; i < plan.boundaries.size(); ++i) route.push_back(plan.evaluate(i, values));
  return route;
}

Plan join_cases(const std::vector<const Case*>& cases) {
  Plan plan;
  plan.stages.resize(cases.size() + 1);
  for (size_t stage = 0; stage < cases.size(); ++stage) {
    const Plan& part = cases[stage]->plan;
    const size_t received = stage == 0 ? 0 : plan.boundaries.back().size();
    Substitution values;
    for (size_t i = 0; i < part.inputs.size(); ++i) {
      const TensorSpec& input = part.inputs[i].tensor;
      const std::vector<Expr> shape =
          i < received ? plan.boundaries.back()[i].shape
                       : add_input(plan, part, input, static_cast<int64_t>(stage));
      for (size_t d = 0; d < shape.size(); ++d) {
        if (const auto name = input.shape[d].as_symbol()) {
          values.emplace(*name, shape[d]);
        } else {
          require(plan, eq(shape[d], input.shape[d]));
        }
      }
    }
    for (const PlanSymbol& symbol : part.symbols) {
      const Expr& value = values.at(symbol.name);
      if (symbol.range.min) require(plan, le(*symbol.range.min, value));
      if (symbol.range.max) require(plan, le(value, *symbol.range.max));
    }
    for (const Condition& condition : part.conditions) require(plan, condition.substitute(values));
    for (TensorSpec& output : plan.boundaries.emplace_back(part.boundaries.front())) {
      for (Expr& size : output.shape) size = size.substitute(values);
    }
  }
  return plan;
}

std::string difference(const Plan& left, const Plan& right) {
  for (size_t i = 0; i < std::min(left.boundaries.size(), right.boundaries.size()); ++i) {
    const std::string first = describe_all(left.boundaries[i]);
    const std::string second = describe_all(right.boundaries[i]);
    if (first != second) {
      return cat("boundary ", i, " is ", first, " in one, and ", second, " in the other");
    }
  }
  return "their boundaries read alike, but their inputs, conditions or stages differ";
}

}  // namespace preshape
