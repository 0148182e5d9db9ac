// The part of Walker that enters nested graphs: no_grad and autocast regions, and cond.

#include <algorithm>
#include <numeric>
#include <utility>

#include "shape_infer/rules/walker.h"

namespace preshape::rules {
namespace {

/// The arguments from `position` on, with lists spread out.
std::vector<const Argument*> operands_from(const Node& node, size_t position) {
  std::vector<const Argument*> operands;
  for (size_t i = position; i < node.arguments.size(); ++i) {
    const Argument& argument = node.arguments[i].argument;
    if (const auto* list = std::get_if<Argument::List>(&argument.value)) {
      for (const Argument& item : *list) operands.push_back(&item);
    } else {
      operands.push_back(&argument);
    }
  }
  return operands;
}

}  // namespace

std::optional<double> Walker::step_nested(const Node& node, Call& call) {
  Mode mode = mode_;
  if (node.target == "higher_order.wrap_with_set_grad_enabled") {
    mode.grad_enabled = call.flag(0);
    return run_nested(node, 1, operands_from(node, 2), mode);
  }
  if (node.target == "higher_order.wrap_with_autocast") {
    const std::string device(call.text(0));
    std::optional<DType>& lower = mode.autocast[device];
    const DType usual = lower.value_or(device == "cpu" ? DType::kBFloat16 : DType::kFloat16);
    lower = call.flag(2, true) ? std::optional(call.dtype(1, usual)) : std::nullopt;
    return run_nested(node, 4, operands_from(node, 5), mode);
  }
  if (node.target == "higher_order.cond") return run_branches(node, call);
  return std::nullopt;
}

double Walker::run_nested(const Node& node, size_t position,
                          const std::vector<const Argument*>& operands, const Mode& mode) {
  const auto* nested =
      position < node.arguments.size()
          ? std::get_if<std::shared_ptr<const Graph>>(&node.arguments[position].argument.value)
          : nullptr;
  if (nested == nullptr || *nested == nullptr || (*nested)->inputs.size() != operands.size()) {
    throw Error("needs a nested graph with one input for each operand");
  }
  const Graph& graph = **nested;
  std::vector<Type> inputs;
  inputs.reserve(operands.size());
  for (const Argument* operand : operands) inputs.push_back(type_of(*operand));

  Walker walker(context_, model_, graph, mode);
  const std::vector<double> costs = walker.run(std::move(inputs));
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto* outer = std::get_if<ValueId>(&operands[i]->value);
    const auto* inner = std::get_if<TensorType>(&walker.types_[graph.inputs[i].index]);
    if (outer != nullptr && inner != nullptr && inner->requires_grad) {
      start_requiring_grad(outer->index);
    }
  }
  results_.clear();
  for (const Argument& output : graph.outputs) results_.push_back(walker.type_of(output));
  return std::accumulate(costs.begin(), costs.end(), 0.0);
}

double Walker::run_branches(const Node& node, Call& call) {
  const std::vector<const Argument*> operands = operands_from(node, 3);
  if (node.arguments.empty()) throw Error("needs a predicate");
  const Type predicate = type_of(node.arguments[0].argument);
  const auto* condition = std::get_if<Condition>(&predicate);
  const bool by_size =
      condition != nullptr && context_.inference.facts.hint(*condition).has_value();
  const auto merge = [&](const Expr& left, const Expr& right, size_t dim, Range range) {
    if (call.known(eq(left, right))) return left;
    if (!by_size) return call.from_data(dim, range);
    return call.holds(*condition) ? left : right;
  };

  const bool was_in_branch = std::exchange(context_.in_branch, true);
  const double first_cost = run_nested(node, 1, operands, mode_);
  const std::vector<Type> first = results_;
  const double cost = std::max(first_cost, run_nested(node, 2, operands, mode_));
  context_.in_branch = was_in_branch;
  const std::vector<Type> second = std::exchange(results_, {});
  call.check(first.size() == second.size(), "branches that give the same number of results");
  bool operand_requires_grad = false;
  for (const Argument* operand : operands) {
    Summary summary;
    summarize(*operand, summary);
    operand_requires_grad |= summary.requires_grad && mode_.grad_enabled;
  }
  for (size_t i = 0; i < first.size(); ++i) {
    const auto* left = std::get_if<TensorType>(&first[i]);
    const auto* right = std::get_if<TensorType>(&second[i]);
    if (left == nullptr || right == nullptr) {
      const auto* integer = std::get_if<Expr>(&first[i]);
      const auto* other = std::get_if<Expr>(&second[i]);
      if (integer != nullptr && other != nullptr) {
        results_.emplace_back(merge(*integer, *other, 0, {}));
      } else if (std::holds_alternative<Condition>(first[i])) {
        results_.emplace_back(eq(call.from_data(0, {.min = 0, .max = 1}), 1));
      } else {
        results_.push_back(std::holds_alternative<Unknown>(second[i]) ? second[i] : first[i]);
      }
      continue;
    }
    call.check(left->dtype == right->dtype && left->shape.size() == right->shape.size(),
               "branches that agree on dtypes and numbers of dimensions");
    TensorType merged = *left;
    // cond is one autograd function: its results need gradients if any operand does.
    merged.requires_grad = operand_requires_grad && is_differentiable(merged.dtype);
    for (size_t dim = 0; dim < merged.shape.size(); ++dim) {
      merged.shape[dim] = merge(left->shape[dim], right->shape[dim], dim, {.min = 0});
    }
    results_.emplace_back(std::move(merged));
  }
  return cost;
}

Type Walker::type_of(const Argument& argument) const {
  if (const auto* id = std::get_if<ValueId>(&argument.value)) return types_.at(id->index);
  if (const auto* integer = std::get_if<int64_t>(&argument.value)) return Expr(*integer);
  if (const auto* flag = std::get_if<bool>(&argument.value)) return eq(*flag ? 1 : 0, 1);
  if (std::holds_alternative<double>(argument.value)) return FloatType{};
  return Unknown{"it is neither a tensor nor a number"};
}

}  // namespace preshape::rules
