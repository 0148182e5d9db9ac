#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shape_infer/graph/graph.h"

namespace preshape::torchscript {

/// Adds inputs and nodes to a model, named as torch.export names them.
class Builder {
 public:
  Argument add_input(InputRole role, TensorType type);
  /// Adds a user's input with a symbol for each of the example's sizes.
  Argument add_example(std::string name, TensorType type);
  /// Returns a value for each of the node's `count` results.
  Argument::List add_node(std::string target, std::vector<NamedArgument> arguments, size_t count);

  /// A trace does arithmetic on sizes with tensors. This adds the same step on integers, given the
  /// ATen operator's bare name, or returns nothing if there is none.
  std::optional<Argument> add_arithmetic(std::string_view name, const Argument::List& operands,
                                         std::string_view rounding);

  void enter(std::string module);
  void leave() { scope_ = model_.scopes[scope_].parent; }
  void set_source(std::string source) { source_ = std::move(source); }
  /// The module under way and its line, to begin an error with.
  std::string place() const;

  Model finish(const Argument& result);

 private:
  ValueId define(std::string name, Type recorded);
  Argument add_step(std::string_view function, const Argument& left, const Argument& right);

  Model model_;
  std::map<std::string, int> uses_of_name_;
  uint32_t scope_ = 0;
  std::string source_;
};

/// The model's own line, from the Python stack that the tracer keeps as a node's source.
std::string model_line(std::string_view stack);

}  // namespace preshape::torchscript
