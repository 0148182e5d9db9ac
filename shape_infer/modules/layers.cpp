#include "shape_infer/modules/layers.h"

#include <algorithm>

#include "shape_infer/modules/python.h"
#include "shape_infer/support/text.h"

namespace preshape {

std::string plain_layer(const Outline& outline, const ModuleCall& call, const Scope& scope) {
  if (!scope.kind.starts_with("torch.nn.modules.") || call.steps.size() != 1 ||
      call.steps[0].is_call || call.arguments.size() != 1 || !call.keywords.empty() ||
      !call.sizes.empty()) {
    return "";
  }
  const Node& node = outline.nodes[call.steps[0].index];
  std::map<std::string, Shape> weights;
  std::map<std::string, std::string> literals;
  for (const auto& [formal, argument, keyword] : node.arguments) {
    const auto* id = std::get_if<ValueId>(&argument.value);
    if (id == nullptr) {
      if (graph_of({formal, argument}) == nullptr) literals[formal] = python_literal(argument);
    } else if (const auto name = outline.weights.find(id->index); name != outline.weights.end()) {
      if (below(scope.module, name->second) != formal) return "";
      weights[formal] = std::get<TensorType>(outline.types[id->index]).shape;
    } else if (formal != "input" && formal != "indices") {
      return "";
    }
  }
  const auto is = [&](std::string_view kind, std::string_view target) {
    return scope.kind.ends_with(kind) && node.target == target;
  };
  const auto has = [&](const char* weight) { return weights.contains(weight) ? "True" : "False"; };
  const auto given = [&](const char* formal, const char* otherwise) {
    return literals.contains(formal) ? literals.at(formal) : otherwise;
  };
  const Shape table = weights.contains("weight") ? weights.at("weight") : Shape();
  if (is(".Linear", "aten.linear.default") && table.size() == 2) {
    return cat("torch.nn.Linear(", table[1], ", ", table[0], ", ", has("bias"), ", 'meta')");
  }
  if (is(".Embedding", "aten.embedding.default") && table.size() == 2) {
    const std::string padding = given("padding_idx", "-1");
    return cat("torch.nn.Embedding(", join(table), ", ", padding == "-1" ? "None" : padding,
               ", None, 2.0, ", given("scale_grad_by_freq", "False"), ", ",
               given("sparse", "False"), ", torch.empty(", join(table), ", device='meta'))");
  }
  if (is(".LayerNorm", "aten.layer_norm.default")) {
    return cat("torch.nn.LayerNorm(", given("normalized_shape", "()"), ", ", given("eps", "1e-5"),
               ", ", has("weight"), ", ", has("bias"), ", 'meta')");
  }
  if (is(".Dropout", "aten.dropout.default"))
    return cat("torch.nn.Dropout(", given("p", "0.5"), ')');
  return "";
}

}  // namespace preshape
