#include "shape_infer/modules/slices.h"

#include <limits>

namespace preshape {
namespace {

bool is_whole_slice(const Node& node) {
  if (node.target != "aten.slice.Tensor" || node.outputs.size() != 1) return false;
  const auto is = [&](size_t position, int64_t wanted) {
    if (position >= node.arguments.size()) return false;
    const auto* given = std::get_if<int64_t>(&node.arguments[position].argument.value);
    return given != nullptr && *given == wanted && !node.arguments[position].keyword;
  };
  return is(2, 0) && is(3, std::numeric_limits<int64_t>::max()) &&
         (node.arguments.size() == 4 || is(4, 1));
}

bool takes_view_of(const Node& node, ValueId value) {
  const std::string_view name = aten_name(node);
  const bool views = name == "slice" || name == "select" || name == "unsqueeze" || name == "expand";
  if (!views || node.arguments.empty()) return false;
  const auto* self = std::get_if<ValueId>(&node.arguments[0].argument.value);
  return self != nullptr && self->index == value.index;
}

}  // namespace

void skip_whole_slices(Outline& outline) {
  std::vector<uint32_t> uses(outline.types.size());
  const auto count = [&](ValueId value) { ++uses[value.index]; };
  for (const Node& node : outline.nodes) for_each_value(node, count);
  for (const Argument& output : outline.outputs) for_each_value(output, count);
  for (size_t i = 0; i + 1 < outline.nodes.size(); ++i) {
    Node& node = outline.nodes[i];
    const Node& next = outline.nodes[i + 1];
    if (is_whole_slice(node) && uses[node.outputs[0].index] == 1 && next.scope == node.scope &&
        takes_view_of(next, node.outputs[0])) {
      node.target = kRename;
      node.arguments.resize(1);
    }
  }
}

}  // namespace preshape
