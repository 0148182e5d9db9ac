// From the shapes of a step's inputs to the shapes at each boundary.
#include <algorithm>

#include "shape_infer/plan/plan.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using Shapes = std::vector<std::vector<int64_t>>;

/// Solves the symbols that appear only inside a formula, such as 2*half.
void solve_formulas(const Plan& plan, const Shapes& shapes, Bindings& values) {
  for (size_t known = SIZE_MAX; known != values.size() && values.size() < plan.symbols.size();) {
    known = values.size();
    for (size_t i = 0; i < shapes.size(); ++i) {
      for (size_t dim = 0; dim < shapes[i].size(); ++dim) {
        const Expr& size = plan.inputs[i].tensor.shape[dim];
        std::set<std::string> open;
        size.collect_symbols(open);
        std::erase_if(open, [&values](const std::string& name) { return values.contains(name); });
        if (open.size() != 1) continue;
        if (const auto value = solve(size, *open.begin(), shapes[i][dim])) {
          values.emplace(*open.begin(), value->evaluate(values));
        }
      }
    }
  }
}

std::string values_text(const Condition& condition, const Bindings& values) {
  std::set<std::string> names;
  condition.collect_symbols(names);
  std::vector<std::string> texts;
  for (const auto& [name, value] : values) {
    if (names.contains(name)) texts.push_back(cat(name, " is ", value));
  }
  return texts.empty() ? "it never holds" : join(texts);
}

/// Fills `values`, or returns false; the reason is built only if `why` is given.
bool bind_into(const Plan& plan, const Shapes& shapes, Bindings& values, std::string* why) {
  const auto refuse = [why](const auto& reason) {
    if (why != nullptr) *why = reason();
    return false;
  };
  const auto misfit = [&](size_t i) {
    const TensorSpec& input = plan.inputs[i].tensor;
    return cat("input ", i, input.name.empty() ? "" : cat(" (", printable(input.name), ")"),
               " has shape ", shape_text(shapes[i]), ", but the plan needs ",
               shape_text(input.shape));
  };
  if (shapes.size() != plan.inputs.size()) {
    return refuse([&] {
      return cat("the plan has ", plan.inputs.size(),
                 plan.inputs.size() == 1 ? " input" : " inputs", ", but got shapes for ",
                 shapes.size());
    });
  }
  for (size_t i = 0; i < shapes.size(); ++i) {
    const std::vector<Expr>& sizes = plan.inputs[i].tensor.shape;
    if (sizes.size() != shapes[i].size()) return refuse([&] { return misfit(i); });
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (shapes[i][dim] < 0) return refuse([&] { return misfit(i); });
      if (const auto name = sizes[dim].as_symbol()) values.emplace(*name, shapes[i][dim]);
    }
  }
  solve_formulas(plan, shapes, values);
  for (size_t i = 0; i < shapes.size(); ++i) {
    for (size_t dim = 0; dim < shapes[i].size(); ++dim) {
      const Expr& size = plan.inputs[i].tensor.shape[dim];
      if (size.evaluate(values) == shapes[i][dim]) continue;
      return refuse([&] {
        if (plan.symbols.empty()) {
          return cat(misfit(i), ": it holds for that shape only. Export the model with ",
                     "dynamic_shapes to plan for others");
        }
        if (!size.as_symbol()) return misfit(i);
        return cat(misfit(i), ", where ", size, " is ", size.evaluate(values));
      });
    }
  }
  const auto broken = [&values](const Condition& condition) {
    return cat("the plan holds only if ", condition, ", but ", values_text(condition, values));
  };
  for (const PlanSymbol& symbol : plan.symbols) {
    const auto found = values.find(symbol.name);
    if (found == values.end()) continue;
    if (symbol.range.min && found->second < *symbol.range.min) {
      return refuse([&] { return broken(le(*symbol.range.min, Expr::symbol(symbol.name))); });
    }
    if (symbol.range.max && found->second > *symbol.range.max) {
      return refuse([&] { return broken(le(Expr::symbol(symbol.name), *symbol.range.max)); });
    }
  }
  for (const Condition& condition : plan.conditions) {
    if (!condition.evaluate(values)) return refuse([&] { return broken(condition); });
  }
  return true;
}

}  // namespace

Bindings Plan::bind(const Shapes& shapes) const {
  Bindings values;
  std::string why;
  if (!bind_into(*this, shapes, values, &why)) throw Error(why);
  return values;
}

std::optional<Bindings> Plan::try_bind(const Shapes& shapes) const {
  try {
    Bindings values;
    if (bind_into(*this, shapes, values, nullptr)) return values;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Signature Plan::evaluate(size_t boundary, const Bindings& values) const {
  if (boundary >= boundaries.size()) throw Error(cat("the plan has no boundary ", boundary));
  Signature signature;
  signature.reserve(boundaries[boundary].size());
  for (const TensorSpec& spec : boundaries[boundary]) {
    BoundTensor tensor{spec.name, {}, spec.dtype, spec.requires_grad, spec.gradient, spec.sharding};
    tensor.shape.reserve(spec.shape.size());
    try {
      Expr bytes = dtype_bytes(spec.dtype);
      for (const Expr& size : spec.shape) {
        const int64_t value = tensor.shape.emplace_back(size.evaluate(values));
        if (value < 0) throw Error(cat("the size ", size, " is negative (", value, ")"));
        bytes = bytes * value;
      }
    } catch (const Error& error) {
      throw Error(cat("boundary ", boundary, ", ", printable(spec.name), " ",
                      shape_text(spec.shape), ": ", error.what()));
    }
    signature.push_back(std::move(tensor));
  }
  return signature;
}

}  // namespace preshape
