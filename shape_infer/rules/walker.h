#pragma once

#include <string>
#include <vector>

#include "shape_infer/rules/call.h"

namespace preshape::rules {

/// The state that no_grad and autocast regions set.
struct Mode {
  bool grad_enabled = true;
  /// For each kind of device with a region around it, the lower dtype; none turns autocast off.
  std::map<std::string, std::optional<DType>, std::less<>> autocast;
};

/// Infers the values of one graph. A nested graph gets a walker of its own.
class Walker {
 public:
  Walker(Context& context, const Model& model, const Graph& graph, Mode mode);

  /// Returns the cost of each node.
  std::vector<double> run(std::vector<Type> inputs);
  std::vector<Type> take_types() { return std::move(types_); }

 private:
  /// An error that already says where it arose.
  struct Located : Error {
    using Error::Error;
  };
  /// What a node's tensor arguments have in common.
  struct Summary {
    const Unknown* unknown = nullptr;
    const TensorType* placed = nullptr;
    bool requires_grad = false;
    bool has_float32 = false;
  };

  double step(const Node& node);
  void summarize(const Argument& argument, Summary& summary) const;
  void apply_autocast(const Node& node, const Operator& entry, const Summary& summary, Call& call);
  /// Takes from the recorded type what a rule cannot know.
  void refine(TensorType& tensor, ValueId output, const Call& call) const;
  void use_recorded(const Node& node, const Unknown& otherwise);
  void write_in_place(const Node& node, bool requires_grad, Call& call);
  void store(const Node& node, bool as_alias);
  void start_requiring_grad(uint32_t value);
  std::string locate(const Node& node) const;

  // In regions.cpp.
  /// Returns nothing unless the node nests a graph of a known kind.
  std::optional<double> step_nested(const Node& node, Call& call);
  double run_nested(const Node& node, size_t position, const std::vector<const Argument*>& operands,
                    const Mode& mode);
  double run_branches(const Node& node, Call& call);
  Type type_of(const Argument& argument) const;

  Context& context_;
  const Model& model_;
  const Graph& graph_;
  Mode mode_;
  std::vector<Type> types_;
  /// Values that share data form a ring.
  std::vector<uint32_t> next_alias_;
  /// The results of the node under way.
  std::vector<Type> results_;
};

}  // namespace preshape::rules
