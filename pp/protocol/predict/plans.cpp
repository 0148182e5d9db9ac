#include "pp/protocol/predict/plans.h"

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

PlanShare::PlanShare(const Plan& plan, int64_t stage) : stage_(stage) {
  std::set<std::string> known;
  for (const PlanInput& input : plan.inputs) {
    if (input.stage > stage) continue;
    plan_.inputs.push_back(input);
    for (const Expr& size : input.tensor.shape) size.collect_symbols(known);
  }
  std::ranges::stable_sort(plan_.inputs, {}, &PlanInput::stage);
  const auto is_known = [&](const auto& formula) {
    std::set<std::string> used;
    formula.collect_symbols(used);
    return std::ranges::includes(known, used);
  };
  std::ranges::copy_if(plan.symbols, std::back_inserter(plan_.symbols),
                       [&](const PlanSymbol& symbol) { return known.contains(symbol.name); });
  std::ranges::copy_if(plan.conditions, std::back_inserter(plan_.conditions), is_known);
  plan_.boundaries.resize(stage + 1);
  if (stage < std::ssize(plan.boundaries)) plan_.boundaries[stage] = plan.boundaries[stage];
  for (const TensorSpec& tensor : plan_.boundaries[stage]) {
    if (std::ranges::all_of(tensor.shape, is_known)) continue;
    throw Error(cat("boundary ", stage, " of the plan depends on an input of a later stage"));
  }
}

Signature PlanShare::evaluate(const StageInputs& given, Shapes& shapes) const {
  size_t position = 0;
  for (const PlanInput& input : plan_.inputs) {
    if (input.stage != stage_) continue;
    auto found = std::ranges::find(given.tensors, input.tensor.name, &BoundTensor::name);
    if (found == given.tensors.end()) {
      if (position >= given.tensors.size()) {
        throw Error(cat("the plan needs the input ", printable(input.tensor.name), ", which stage ",
                        input.stage, " was not given"));
      }
      found = given.tensors.begin() + static_cast<ptrdiff_t>(position);
    }
    ++position;
    shapes.push_back(found->shape);
  }
  return plan_.evaluate(stage_, plan_.bind(shapes));
}

Plan join_cases(const std::vector<Case>& cases) {
  Plan plan;
  plan.stages.resize(cases.size() + 1);
  for (size_t stage = 0; stage < cases.size(); ++stage) {
    const Plan& part = cases[stage].plan;
    const size_t received = stage == 0 ? 0 : plan.boundaries.back().size();
    const auto takes = [](const TensorSpec& sent, const PlanInput& input) {
      return input.tensor.name.empty() && sent.shape.size() == input.tensor.shape.size();
    };
    if (stage > 0 && std::ranges::mismatch(plan.boundaries.back(), part.inputs, takes).in1 !=
                         plan.boundaries.back().end()) {
      throw Error(cat("stage ", stage, " has not yet run on what stage ", stage - 1, " sends"));
    }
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
