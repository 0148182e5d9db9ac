#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "shape_infer/graph/graph.h"
#include "shape_infer/pt2/schema.h"
#include "shape_infer/pt2/symbols.h"

namespace preshape::pt2 {

/// The module calls of a program, from its nodes' nn_module_stack.
class Scopes {
 public:
  explicit Scopes(std::vector<Scope>& scopes) : scopes_(scopes) {}
  /// A node that PyTorch added, which has no stack, takes the scope of the node before it.
  uint32_t of(std::string_view stack);

 private:
  std::vector<Scope>& scopes_;
  std::unordered_map<std::string_view, uint32_t> known_;
  uint32_t last_ = 0;
};

/// Reads one graph, and through further readers those nested in it.
class GraphReader {
 public:
  GraphReader(Symbols& symbols, Scopes& scopes) : symbols_(symbols), scopes_(scopes) {}

  void add_input(std::string_view name) { graph_.inputs.push_back(define(name)); }
  /// Reads the nodes, outputs and recorded types, once the inputs are added.
  Graph read(Element json);
  Argument argument(Element json);

 private:
  ValueId define(std::string_view name);
  ValueId use(Element name) const;
  Argument argument(std::string_view tag, Element content);
  void define_outputs(std::string_view tag, Element content, std::vector<ValueId>& outputs);
  Node node(Element json);
  std::shared_ptr<const Graph> nested(Element json);

  Symbols& symbols_;
  Scopes& scopes_;
  Graph graph_;
  std::unordered_map<std::string_view, ValueId> ids_;
};

}  // namespace preshape::pt2
