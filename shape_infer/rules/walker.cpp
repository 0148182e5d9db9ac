#include "shape_infer/rules/walker.h"

#include <numeric>
#include <utility>

#include "shape_infer/rules/common.h"
#include "shape_infer/support/text.h"

namespace preshape::rules {
namespace {

std::string operator_name(const Node& node) {
  const std::string_view target = node.target;
  return printable(target.starts_with("aten.") ? target.substr(0, target.find('.', 5)) : target);
}

const ValueId* first_value(const Node& node) {
  return node.arguments.empty() ? nullptr : std::get_if<ValueId>(&node.arguments[0].argument.value);
}

}  // namespace

Walker::Walker(Context& context, const Model& model, const Graph& graph, Mode mode)
    : context_(context),
      model_(model),
      graph_(graph),
      mode_(std::move(mode)),
      types_(graph.values.size()),
      next_alias_(graph.values.size()) {
  std::iota(next_alias_.begin(), next_alias_.end(), 0);
}

std::vector<double> Walker::run(std::vector<Type> inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    types_.at(graph_.inputs.at(i).index) = std::move(inputs[i]);
  }
  std::vector<double> costs;
  costs.reserve(graph_.nodes.size());
  for (const Node& node : graph_.nodes) {
    if (&graph_ == &model_.graph) context_.node = static_cast<uint32_t>(costs.size());
    try {
      costs.push_back(step(node));
    } catch (const Located&) {
      throw;
    } catch (const Refusal&) {
      throw;
    } catch (const Error& error) {
      const std::string_view text = error.what();
      throw Located(
          cat(locate(node), operator_name(node), text.starts_with("needs ") ? " " : ": ", text));
    }
  }
  return costs;
}

double Walker::step(const Node& node) {
  const Target target = Registry::instance().find(node.target);
  results_.clear();
  Call call(context_, graph_, types_, node, target, results_);
  if (const std::optional<double> cost =
          target.entry == nullptr ? step_nested(node, call) : std::nullopt) {
    store(node, false);
    return *cost;
  }

  Summary summary;
  for (const NamedArgument& named : node.arguments) summarize(named.argument, summary);
  std::string refusal = target.entry == nullptr ? "it has no rule" : "";
  if (refusal.empty() && summary.unknown == nullptr) {
    try {
      if (!target.in_place) apply_autocast(node, *target.entry, summary, call);
      target.entry->rule(call);
    } catch (const Refusal& error) {
      refusal = error.what();
    }
  }
  const bool by_rule = refusal.empty() && summary.unknown == nullptr;
  if (!refusal.empty()) {
    refusal = cat(locate(node), operator_name(node), " cannot be inferred: ", refusal);
    if (context_.rules_only) throw Refusal(refusal);
  }
  if (!by_rule)
    use_recorded(node, summary.unknown != nullptr ? *summary.unknown : Unknown{refusal});

  const ValueId* first = first_value(node);
  const auto* self = first != nullptr ? std::get_if<TensorType>(&types_[first->index]) : nullptr;
  const Gradient gradient = call.gradient();
  bool requires_grad = self != nullptr ? self->requires_grad : summary.requires_grad;
  if (gradient == Gradient::kFromAny) requires_grad = summary.requires_grad;
  if (gradient != Gradient::kView) requires_grad &= mode_.grad_enabled;
  if (gradient == Gradient::kNever) requires_grad = false;
  if (gradient == Gradient::kByRule) requires_grad = true;

  for (size_t i = 0; i < results_.size(); ++i) {
    auto* tensor = std::get_if<TensorType>(&results_[i]);
    if (tensor == nullptr) continue;
    tensor->requires_grad &= requires_grad;
    if (!by_rule) continue;
    if (!call.device().empty()) {
      tensor->device = call.device();
    } else if (summary.placed != nullptr) {
      tensor->device = summary.placed->device;
    }
    if (!context_.rules_only && i < node.outputs.size()) refine(*tensor, node.outputs[i], call);
  }
  const double cost = call.cost();
  if (target.in_place && self != nullptr) write_in_place(node, requires_grad, call);
  store(node, self != nullptr && (target.in_place || gradient == Gradient::kView));
  return cost;
}

void Walker::summarize(const Argument& argument, Summary& summary) const {
  if (const auto* list = std::get_if<Argument::List>(&argument.value)) {
    for (const Argument& item : *list) summarize(item, summary);
  }
  const auto* id = std::get_if<ValueId>(&argument.value);
  if (id == nullptr) return;
  const Type& type = types_.at(id->index);
  if (const auto* tensor = std::get_if<TensorType>(&type)) {
    summary.requires_grad |= tensor->requires_grad;
    summary.has_float32 |= tensor->dtype == DType::kFloat32;
    // Scalars and indices on the CPU may join tensors that are elsewhere.
    if (summary.placed == nullptr || summary.placed->device == std::string_view("cpu")) {
      summary.placed = tensor;
    }
  } else if (const auto* unknown = std::get_if<Unknown>(&type)) {
    if (summary.unknown == nullptr) summary.unknown = unknown;
    summary.requires_grad = true;
  }
}

void Walker::apply_autocast(const Node& node, const Operator& entry, const Summary& summary,
                            Call& call) {
  if (summary.placed == nullptr || (entry.on_cpu == Cast::kNone && entry.on_cuda == Cast::kNone)) {
    return;
  }
  const std::string& device = summary.placed->device;
  const Cast cast = device == "cpu" ? entry.on_cpu : entry.on_cuda;
  auto region = mode_.autocast.find(device);
  if (region == mode_.autocast.end()) {
    // Autocast around the whole trace leaves no node: it shows as a product in lower precision.
    if (context_.rules_only || cast != Cast::kLower || !summary.has_float32) return;
    if (node.outputs.empty()) return;
    const auto* seen = std::get_if<TensorType>(&graph_.values.at(node.outputs[0].index).recorded);
    if (seen == nullptr || dtype_bytes(seen->dtype) != 2 || !is_floating(seen->dtype)) return;
    region = mode_.autocast.emplace(device, seen->dtype).first;
  }
  if (!region->second || cast == Cast::kNone) return;
  const bool lower = cast == Cast::kLower || (cast == Cast::kWidest && !summary.has_float32);
  call.set_autocast(device, lower ? *region->second : DType::kFloat32);
}

void Walker::refine(TensorType& tensor, ValueId output, const Call& call) const {
  const auto* seen = std::get_if<TensorType>(&graph_.values.at(output.index).recorded);
  if (seen == nullptr) return;
  // A trace made under autocast, or with another default dtype, shows that nowhere else.
  if (is_floating(seen->dtype) && is_floating(tensor.dtype)) tensor.dtype = seen->dtype;
  if (context_.inference.origins.empty() || seen->shape.size() != tensor.shape.size()) return;
  for (size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    if (call.depends_on_data(tensor.shape[dim]) && !call.depends_on_data(seen->shape[dim])) {
      tensor.shape[dim] = seen->shape[dim];
    }
  }
}

void Walker::use_recorded(const Node& node, const Unknown& otherwise) {
  results_.clear();
  for (const ValueId output : node.outputs) {
    const Type& recorded = graph_.values.at(output.index).recorded;
    if (context_.rules_only || std::holds_alternative<Unknown>(recorded)) {
      results_.emplace_back(otherwise);
      continue;
    }
    std::set<std::string> symbols;
    Type& result = results_.emplace_back(recorded);
    if (auto* tensor = std::get_if<TensorType>(&result)) {
      tensor->requires_grad = is_differentiable(tensor->dtype);
      for (const Expr& size : tensor->shape) size.collect_symbols(symbols);
    } else if (const auto* integer = std::get_if<Expr>(&result)) {
      integer->collect_symbols(symbols);
    } else if (const auto* condition = std::get_if<Condition>(&result)) {
      condition->collect_symbols(symbols);
    }
    for (const std::string& symbol : symbols) {
      if (!context_.inference.facts.hint(Expr::symbol(symbol))) {
        context_.inference.origins.emplace(symbol, context_.node);
      }
    }
  }
}

void Walker::write_in_place(const Node& node, bool requires_grad, Call& call) {
  const uint32_t index = first_value(node)->index;
  const TensorType& self = std::get<TensorType>(types_[index]);
  const auto* result = results_.size() == 1 ? std::get_if<TensorType>(&results_[0]) : nullptr;
  if (requires_grad) start_requiring_grad(index);
  if (result == nullptr) return;
  require_shape(call, result->shape, self.shape, "a result of the shape that it overwrites");
  call.check(can_cast(result->dtype, self.dtype), "a result that fits the dtype it overwrites");

  results_[0] = self;
}

void Walker::store(const Node& node, bool as_alias) {
  if (!results_.empty() && !node.outputs.empty() && results_.size() != node.outputs.size()) {
    throw Error(cat("it gives ", results_.size(), " results, not ", node.outputs.size()));
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const uint32_t index = node.outputs[i].index;
    types_.at(index) = results_.empty() ? Unknown{cat(operator_name(node), " gives no value")}
                                        : std::move(results_[i]);
    if (as_alias) std::swap(next_alias_[index], next_alias_[first_value(node)->index]);
  }
}

void Walker::start_requiring_grad(uint32_t value) {
  const auto* written = std::get_if<TensorType>(&types_.at(value));
  if (written == nullptr || written->requires_grad) return;
  uint32_t alias = value;
  do {
    auto* tensor = std::get_if<TensorType>(&types_[alias]);
    if (tensor != nullptr && !tensor->requires_grad && is_differentiable(tensor->dtype)) {
      tensor->requires_grad = true;
      if (&graph_ == &model_.graph) context_.inference.requires_grad_after[alias] = context_.node;
    }
    alias = next_alias_[alias];
  } while (alias != value);
}

std::string Walker::locate(const Node& node) const {
  std::string place = node.scope < model_.scopes.size() ? model_.scopes[node.scope].module : "";
  if (!node.source.empty())
    place = place.empty() ? node.source : cat(place, " (", node.source, ')');
  return place.empty() ? place : cat(printable(place), ": ");
}

}  // namespace preshape::rules

namespace preshape {

Inference infer(const Model& model, const InferOptions& options) {
  Inference inference{.facts = model.facts};
  rules::Context context{inference, options.rules_only};
  std::vector<Type> inputs;
  inputs.reserve(model.graph.inputs.size());
  for (const ValueId input : model.graph.inputs) {
    inputs.push_back(model.graph.values.at(input.index).recorded);
  }
  rules::Walker walker(context, model, model.graph, {});
  inference.costs = walker.run(std::move(inputs));
  inference.types = walker.take_types();
  return inference;
}

}  // namespace preshape
