#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shape_infer/graph/graph.h"

namespace preshape {

template <typename Visit>
void for_each_value(const Argument& argument, const Visit& visit) {
  if (const auto* id = std::get_if<ValueId>(&argument.value)) {
    visit(*id);
  } else if (const auto* list = std::get_if<Argument::List>(&argument.value)) {
    for (const Argument& item : *list) for_each_value(item, visit);
  }
}

template <typename Visit>
void for_each_value(const Node& node, const Visit& visit) {
  for (const NamedArgument& named : node.arguments) for_each_value(named.argument, visit);
}

/// "add" for "aten.add.Tensor"; empty outside ATen.
std::string_view aten_name(const Node& node);

/// Whether `node` is one of Python's operators on numbers.
bool is_arithmetic(const Node& node);

/// The graph that is this argument, or null.
const Graph* graph_of(const NamedArgument& named);

/// An accelerator's kind of device if any input was on one, else "cpu".
std::string traced_device(const Graph& graph);

/// The graph of an autocast or no_grad region; null for any other node.
const Graph* region_of(const Node& node);

/// Whether running `node` again, in another stage, is cheap and gives the same result.
bool is_repeatable(const Node& node);

/// Whether `node` only restates a dtype or device of the trace, so that no stage runs it.
bool is_annotation(const Node& node);

/// Which values of a graph may share memory, and where that memory is written in place.
class Effects {
 public:
  explicit Effects(const Graph& graph);

  /// The first of the values that may share memory with `value`.
  uint32_t root(ValueId value) const { return roots_[value.index]; }
  /// The last node that writes the memory of `value`.
  std::optional<uint32_t> last_write(ValueId value) const { return writes_[root(value)]; }
  /// Also true if an operator whose effects are not known, such as a custom one, is given it.
  bool may_change(ValueId value) const { return last_write(value) || exposed_[root(value)]; }

 private:
  void add_operator(const Node& node, uint32_t index);
  void add_nested(const Node& node, const Graph& nested, uint32_t index);

  std::vector<uint32_t> roots_;
  std::vector<std::optional<uint32_t>> writes_;
  std::vector<bool> exposed_;
};

}  // namespace preshape
