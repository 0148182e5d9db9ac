#include "shape_infer/torchscript/builder.h"

#include <algorithm>
#include <utility>

#include "shape_infer/support/text.h"

namespace preshape::torchscript {
namespace {

void flatten(const Argument& argument, std::vector<Argument>& leaves) {
  if (const auto* list = std::get_if<Argument::List>(&argument.value)) {
    for (const Argument& item : *list) flatten(item, leaves);
  } else {
    leaves.push_back(argument);
  }
}

}  // namespace

ValueId Builder::define(std::string name, Type recorded) {
  std::replace(name.begin(), name.end(), '.', '_');
  const std::string stem = name;
  while (!uses_of_name_.emplace(name, 0).second) name = cat(stem, '_', ++uses_of_name_[stem]);
  model_.graph.values.push_back({std::move(name), std::move(recorded)});
  return {static_cast<uint32_t>(model_.graph.values.size() - 1)};
}

Argument Builder::add_input(InputRole role, TensorType type) {
  const ValueId id = define(role.name, std::move(type));
  model_.graph.inputs.push_back(id);
  model_.roles.push_back(std::move(role));
  return {id};
}

Argument Builder::add_example(std::string name, TensorType type) {
  for (size_t dim = 0; dim < type.shape.size(); ++dim) {
    const int64_t traced = *type.shape[dim].constant();
    if (traced == 0) continue;
    const std::string symbol = cat(name, "_dim", dim);
    model_.facts.declare(symbol, {.min = 1}, traced);
    type.shape[dim] = Expr::symbol(symbol);
  }
  return add_input({InputRole::Kind::kUser, std::move(name)}, std::move(type));
}

Argument::List Builder::add_node(std::string target, std::vector<NamedArgument> arguments,
                                 size_t count) {
  const size_t start = target.find('.') + 1;
  const std::string name = target.substr(start, target.find('.', start) - start);
  Node node{std::move(target), std::move(arguments), {}, scope_, source_};
  Argument::List results;
  for (size_t i = 0; i < count; ++i) {
    node.outputs.push_back(define(name, Unknown{"a trace records no types"}));
    results.push_back({node.outputs.back()});
  }
  model_.graph.nodes.push_back(std::move(node));
  return results;
}

Argument Builder::add_step(std::string_view function, const Argument& left, const Argument& right) {
  return add_node(cat("_operator.", function), {{"a", left}, {"b", right}}, 1)[0];
}

std::optional<Argument> Builder::add_arithmetic(std::string_view name,
                                                const Argument::List& operands,
                                                std::string_view rounding) {
  const Argument zero{int64_t{0}};
  if (name.ends_with('_')) name.remove_suffix(1);
  if (operands.size() == 1) {
    if (name == "detach" || name == "clone") return operands[0];
    return name == "neg" ? std::optional(add_step("sub", zero, operands[0])) : std::nullopt;
  }
  // A third operand is alpha.
  const auto* alpha = operands.size() == 3 ? std::get_if<int64_t>(&operands[2].value) : nullptr;
  if (operands.size() != 2 && (alpha == nullptr || *alpha != 1)) return std::nullopt;
  const Argument& left = operands[0];
  const Argument& right = operands[1];
  if (name == "add" || name == "sub" || name == "mul") return add_step(name, left, right);
  if (name == "rsub") return add_step("sub", operands[1], operands[0]);
  if (name == "remainder") return add_step("mod", left, right);
  if (name == "div" && rounding == "trunc") {
    // Rounding towards zero is rounding down, on the condition that nothing is negative.
    for (const Argument& operand : {left, right}) {
      add_node("aten._assert_scalar.default",
               {{"self", add_step("ge", operand, zero)},
                {"assert_msg", {std::string("a size is negative")}}},
               0);
    }
  }
  if (name == "floor_divide" || name == "floordiv" || (name == "div" && !rounding.empty())) {
    return add_step("floordiv", left, right);
  }
  return std::nullopt;
}

void Builder::enter(std::string module) {
  model_.scopes.push_back({std::move(module), scope_});
  scope_ = static_cast<uint32_t>(model_.scopes.size() - 1);
}

std::string Builder::place() const {
  const std::string& module = model_.scopes[scope_].module;
  return printable(cat(module.empty() ? "the root module" : module,
                       source_.empty() ? "" : cat(" (", source_, ')')));
}

Model Builder::finish(const Argument& result) {
  flatten(result, model_.graph.outputs);
  return std::move(model_);
}

std::string model_line(std::string_view stack) {
  // Innermost first, each line is "path(number): function".
  while (!stack.empty()) {
    const std::string_view line = stack.substr(0, stack.find('\n'));
    stack.remove_prefix(std::min(line.size() + 1, stack.size()));
    const size_t close = line.find("): ");
    const size_t open = line.rfind('(', close);
    if (close == std::string_view::npos || open == std::string_view::npos) break;
    if (line.find("/torch/") != std::string_view::npos) continue;
    const std::string_view path = line.substr(0, open);
    return cat(path.substr(path.rfind('/') + 1), ':', line.substr(open + 1, close - open - 1));
  }
  return "";
}

}  // namespace preshape::torchscript
