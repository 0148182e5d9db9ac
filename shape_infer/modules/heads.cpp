#include "shape_infer/modules/heads.h"

#include <algorithm>

namespace preshape {

void free_head_count(Node& node, const std::vector<Type>& types, const Facts& facts) {
  const bool expands = node.target == "aten.expand.default";
  const bool reshapes = node.target == "aten.view.default" || node.target == "aten.reshape.default";
  if (!(expands || reshapes) || node.arguments.size() < 2) return;
  const auto* self = std::get_if<ValueId>(&node.arguments[0].argument.value);
  auto* list = std::get_if<Argument::List>(&node.arguments[1].argument.value);
  const auto* input = self != nullptr ? std::get_if<TensorType>(&types[self->index]) : nullptr;
  if (input == nullptr || list == nullptr) return;
  Shape sizes;
  for (const Argument& item : *list) {
    const auto* id = std::get_if<ValueId>(&item.value);
    const auto* literal = std::get_if<int64_t>(&item.value);
    const auto* formula = id != nullptr ? std::get_if<Expr>(&types[id->index]) : nullptr;
    if (literal == nullptr && formula == nullptr) return;
    sizes.push_back(literal != nullptr ? Expr(*literal) : facts.simplify(*formula));
    // A size that depends on data may be 0, beside which -1 has no meaning.
    if (reshapes && facts.hint(sizes.back()).value_or(0) < 1) return;
  }
  for (size_t i = 0; i < std::min(sizes.size(), input->shape.size()); ++i) {
    const bool kept = sizes[i].same(facts.simplify(input->shape[i]));
    const bool frees = expands ? kept && sizes.size() == input->shape.size() : !kept;
    if (frees && sizes[i].constant() > 1) (*list)[i] = {int64_t{-1}};
    if (reshapes && !kept) return;
  }
}

}  // namespace preshape
