#include "shape_infer/cut/effects.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <unordered_set>

namespace preshape {
namespace {

using Names = std::unordered_set<std::string_view>;

Names words(std::string_view text) {
  Names names;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(' ', start), text.size());
    names.insert(text.substr(start, end - start));
    start = end + 1;
  }
  return names;
}

/// Operators whose results are, or can be, their first argument's memory.
bool is_view(std::string_view name) {
  static const Names kViews = words(
      "_unsafe_view adjoint alias as_strided broadcast_to chunk conj contiguous detach diagonal "
      "dsplit expand expand_as flatten hsplit imag lift_fresh mH mT moveaxis movedim narrow "
      "numpy_T permute ravel real reshape reshape_as resolve_conj resolve_neg select slice split "
      "split_with_sizes squeeze swapaxes swapdims t tensor_split to transpose type_as unbind "
      "unflatten unfold unsqueeze view view_as view_as_complex view_as_real vsplit");
  return kViews.contains(name);
}

bool is_in_place(std::string_view name) {
  if (!name.ends_with("__")) return name.ends_with('_');
  return name.starts_with("__i") && name != "__invert__";
}

bool is_set(const Node& node, std::string_view name) {
  const auto found = std::ranges::find(node.arguments, name, &NamedArgument::name);
  const bool* flag =
      found == node.arguments.end() ? nullptr : std::get_if<bool>(&found->argument.value);
  return flag == nullptr || *flag;
}

}  // namespace

std::string_view aten_name(const Node& node) {
  const std::string_view target = node.target;
  return target.starts_with("aten.") ? target.substr(5, target.find('.', 5) - 5) : "";
}

bool is_arithmetic(const Node& node) {
  return node.target.starts_with("_operator.") || node.target.starts_with("math.") ||
         node.target.starts_with("torch.sym_") || node.target.starts_with("torch._sym_");
}

const Graph* graph_of(const NamedArgument& named) {
  const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&named.argument.value);
  return graph == nullptr ? nullptr : graph->get();
}

std::string traced_device(const Graph& graph) {
  for (const ValueId id : graph.inputs) {
    const auto* type = std::get_if<TensorType>(&graph.values[id.index].recorded);
    if (type != nullptr && type->device != "cpu") return type->device;
  }
  return "cpu";
}

const Graph* region_of(const Node& node) {
  if (!node.target.starts_with("higher_order.wrap_with_")) return nullptr;
  const auto found = std::ranges::find_if(node.arguments, graph_of);
  return found == node.arguments.end() ? nullptr : graph_of(*found);
}

bool is_annotation(const Node& node) {
  return node.target.starts_with("aten._assert_tensor_metadata") && node.outputs.empty();
}

bool is_repeatable(const Node& node) {
  // What masks, positions and rotary tables are made of. Anything else is sent, which is never
  // wrong.
  static const Names kCheap = words(
      "__and__ __or__ _to_copy abs add all any arange bitwise_and bitwise_not bitwise_or bmm cat "
      "ceil clamp clamp_max clamp_min clone cos cumsum diff div eq exp eye flip floor floor_divide "
      "full full_like gather ge gt index index_select le lift_fresh_copy linspace log logical_and "
      "logical_not logical_or lt masked_fill matmul maximum minimum mul ne neg new_full new_ones "
      "new_zeros ones ones_like outer polar pow reciprocal remainder repeat repeat_interleave rsub "
      "scalar_tensor sin sqrt stack sub sym_numel sym_size tril triu where zeros zeros_like");
  if (const Graph* region = region_of(node)) {
    return std::ranges::all_of(region->nodes, is_repeatable);
  }
  const std::string_view name = aten_name(node);
  return is_arithmetic(node) || is_annotation(node) || is_view(name) || kCheap.contains(name);
}

Effects::Effects(const Graph& graph)
    : roots_(graph.values.size()), writes_(graph.values.size()), exposed_(graph.values.size()) {
  std::iota(roots_.begin(), roots_.end(), 0);
  for (uint32_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (!aten_name(node).empty()) {
      add_operator(node, index);
      continue;
    }
    bool known = is_arithmetic(node);
    for (const NamedArgument& named : node.arguments) {
      if (const Graph* nested = graph_of(named)) {
        add_nested(node, *nested, index);
        known = true;
      }
    }
    if (!known) for_each_value(node, [this](ValueId value) { exposed_[root(value)] = true; });
  }
}

void Effects::add_operator(const Node& node, uint32_t index) {
  if (node.arguments.empty()) return;
  const std::string_view name = aten_name(node);
  const auto write = [&](ValueId value) { writes_[root(value)] = index; };
  const auto share = [&](ValueId value) {
    for (const ValueId output : node.outputs) roots_[output.index] = root(value);
  };
  if (is_in_place(name)) for_each_value(node.arguments[0].argument, write);
  if (is_in_place(name) || is_view(name) || name.ends_with("dropout")) {
    for_each_value(node.arguments[0].argument, share);
  }
  for (const NamedArgument& named : node.arguments) {
    if (named.name == "out") {
      for_each_value(named.argument, write);
      for_each_value(named.argument, share);
    } else if (named.name.starts_with("running_") && is_set(node, "training") &&
               is_set(node, "use_input_stats") && !name.ends_with("_no_training")) {
      for_each_value(named.argument, write);
    }
  }
}

void Effects::add_nested(const Node& node, const Graph& nested, uint32_t index) {
  const Effects inner(nested);
  // A nested graph's inputs are the node's last operands.
  std::vector<ValueId> operands;
  for_each_value(node, [&operands](ValueId value) { operands.push_back(value); });
  const size_t count = std::min(operands.size(), nested.inputs.size());
  for (size_t i = 1; i <= count; ++i) {
    const ValueId outside = operands[operands.size() - i];
    const ValueId inside = nested.inputs[nested.inputs.size() - i];
    if (inner.last_write(inside)) writes_[root(outside)] = index;
    if (inner.may_change(inside)) exposed_[root(outside)] = true;
    for (size_t k = 0; k < std::min(nested.outputs.size(), node.outputs.size()); ++k) {
      for_each_value(nested.outputs[k], [&](ValueId result) {
        if (inner.root(result) == inside.index) roots_[node.outputs[k].index] = root(outside);
      });
    }
  }
}

}  // namespace preshape
