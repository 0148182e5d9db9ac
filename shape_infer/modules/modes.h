#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shape_infer/graph/graph.h"

namespace preshape {

/// An argument of a node that follows its module's mode.
struct ModeSwitch {
  /// An index into Node::arguments.
  size_t argument = 0;
  Argument training;
  Argument evaluating;
  /// Whether the module was training when it was traced.
  bool traced = false;
};

/// What train() and eval() change in a traced model. An export records no mode, only the flags that
/// its operators were given, so the mode is read from those.
class Modes {
 public:
  /// `model` must outlive this.
  explicit Modes(const Model& model);

  /// True also if nothing in the graph shows a mode.
  bool exported_training() const { return training_; }
  /// `node` may be of a nested graph.
  std::optional<ModeSwitch> switch_of(const Node& node) const;
  /// A copy of the graph in that mode.
  Graph in_mode(const Graph& graph, bool training) const;
  /// A warning if these nodes of the model cannot be put in that mode; else empty.
  std::string loss(const std::vector<uint32_t>& nodes, bool training) const;

 private:
  std::optional<ModeSwitch> flag_of(const Node& node) const;
  bool is_layer(const Node& node) const;
  std::string loss(const Node& node, bool training) const;

  const Model* model_;
  /// The modules that count their batches, as a batch norm that is not frozen does.
  std::set<std::string, std::less<>> counting_;
  bool training_ = true;
};

}  // namespace preshape
