#include "shape_infer/modules/modes.h"

#include <algorithm>
#include <array>

#include "shape_infer/cut/effects.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr std::string_view kCounter = "num_batches_tracked";

template <typename Visit>
void for_each_node(const Node& node, const Visit& visit) {
  visit(node);
  for (const NamedArgument& named : node.arguments) {
    if (const Graph* nested = graph_of(named)) {
      for (const Node& inner : nested->nodes) for_each_node(inner, visit);
    }
  }
}

template <typename Literal>
const Literal* literal_named(const Node& node, std::string_view name) {
  const auto found = std::ranges::find(node.arguments, name, &NamedArgument::name);
  return found == node.arguments.end() ? nullptr : std::get_if<Literal>(&found->argument.value);
}

bool is_positive(const Node& node, std::string_view name) {
  const auto* value = literal_named<double>(node, name);
  return value != nullptr && *value > 0;
}

bool is_attention(const Node& node) {
  return aten_name(node).find("scaled_dot_product") != std::string_view::npos;
}

bool is_random(std::string_view name) {
  constexpr std::array kStems = {"bernoulli", "exponential", "multinomial", "normal",
                                 "poisson",   "rand",        "uniform"};
  return std::ranges::any_of(kStems, [&](const char* stem) { return name.starts_with(stem); });
}

}  // namespace

Modes::Modes(const Model& model) : model_(&model) {
  for (const InputRole& role : model.roles) {
    if (!role.name.ends_with(kCounter)) continue;
    const size_t dot = role.name.rfind('.');
    counting_.insert(role.name.substr(0, dot == std::string::npos ? 0 : dot));
  }
  // A layer's flag is its mode. A function's may be a constant, so it is the weaker sign.
  std::optional<bool> layers;
  std::optional<bool> functions;
  for (const Node& outer : model.graph.nodes) {
    for_each_node(outer, [&](const Node& node) {
      const std::optional<ModeSwitch> flag = flag_of(node);
      std::optional<bool>& seen = is_layer(node) ? layers : functions;
      if (flag) seen = seen.value_or(false) || flag->traced;
    });
  }
  training_ = layers.value_or(functions.value_or(true));
  // A training model often has its batch norms alone in evaluation mode.
  if (!training_ && functions.value_or(false) && !counting_.empty()) training_ = true;
}

bool Modes::is_layer(const Node& node) const {
  const Scope& scope = model_->scopes[node.scope];
  if (counting_.contains(scope.module)) return true;
  return scope.kind.starts_with("torch.nn.") && !is_attention(node);
}

std::optional<ModeSwitch> Modes::flag_of(const Node& node) const {
  const std::string_view name = aten_name(node);
  const bool counts = counting_.contains(model_->scopes[node.scope].module);
  const bool normalises = name.find("_norm") != std::string_view::npos;
  if (name.empty() || (normalises && !counts)) return std::nullopt;
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const std::string& formal = node.arguments[i].name;
    const Argument& given = node.arguments[i].argument;
    const auto* flag = std::get_if<bool>(&given.value);
    if (flag != nullptr &&
        (formal == "train" || formal == "training" || formal == "use_input_stats")) {
      return ModeSwitch{i, {true}, {false}, *flag};
    }
    if (formal == "dropout_p" && is_positive(node, formal))
      return ModeSwitch{i, given, {0.0}, true};
    const auto* step = std::get_if<int64_t>(&given.value);
    if (counts && (name == "add" || name == "add_") && step != nullptr && *step == 1) {
      return ModeSwitch{i, given, {int64_t{0}}, true};
    }
  }
  return std::nullopt;
}

std::optional<ModeSwitch> Modes::switch_of(const Node& node) const {
  std::optional<ModeSwitch> flag = flag_of(node);
  return flag && (is_layer(node) || flag->traced == training_) ? flag : std::nullopt;
}

Graph Modes::in_mode(const Graph& graph, bool training) const {
  Graph copy = graph;
  for (Node& node : copy.nodes) {
    if (const auto found = switch_of(node)) {
      node.arguments[found->argument].argument = training ? found->training : found->evaluating;
    }
    for (NamedArgument& named : node.arguments) {
      if (const Graph* nested = graph_of(named)) {
        named.argument.value = std::make_shared<const Graph>(in_mode(*nested, training));
      }
    }
  }
  return copy;
}

std::string Modes::loss(const Node& node, bool training) const {
  const std::string_view name = aten_name(node);
  const std::optional<ModeSwitch> flag = flag_of(node);
  const Scope& scope = model_->scopes[node.scope];
  if (!training) {
    return training_ && is_random(name) ? "it still draws random numbers" : "";
  }
  const bool drops = scope.kind.starts_with("torch.nn.modules.dropout.");
  if (drops && name == "clone") return "decomposition has removed its dropout";
  if (counting_.contains(scope.module) && name.ends_with("_no_training")) {
    return "decomposition has fixed its statistics";
  }
  if (flag && !flag->traced && literal_named<double>(node, "momentum") != nullptr &&
      !is_positive(node, "momentum")) {
    return "its cumulative average is not in the graph";
  }
  const bool zero =
      flag ? name.ends_with("dropout") && !drops && !is_positive(node, "p") : is_attention(node);
  if (!zero || training_) return "";
  return cat("its rate of ", flag ? "" : "attention ",
             "dropout, if it has one, is not in the graph");
}

std::string Modes::loss(const std::vector<uint32_t>& nodes, bool training) const {
  std::string text;
  for (const uint32_t index : nodes) {
    for_each_node(model_->graph.nodes[index], [&](const Node& node) {
      const std::string why = text.empty() ? loss(node, training) : "";
      if (why.empty()) return;
      const std::string& module = model_->scopes[node.scope].module;
      text = printable(
          cat(training ? "train()" : "eval()", " cannot switch all of ",
              module.empty() ? "the model" : module,
              node.source.empty() ? "" : cat(" (", node.source, ')'), ": ", why, ". ",
              training
                  ? "Export the model in training mode"
                  : "If only training should do that, evaluate with an export in evaluation mode"));
    });
  }
  return text;
}

}  // namespace preshape
