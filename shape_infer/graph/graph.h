#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "shape_infer/graph/dtype.h"
#include "shape_infer/sym/facts.h"

namespace preshape {

using Shape = std::vector<Expr>;

struct TensorType {
  Shape shape;
  DType dtype = DType::kFloat32;
  bool requires_grad = false;
  /// The kind of device, such as "cpu" or "cuda": autocast applies to one kind.
  std::string device = "cpu";
};

/// A float computed in the graph, whose value is not tracked.
struct FloatType {};
/// A value about which nothing is known. It is harmless unless it reaches a boundary.
struct Unknown {
  std::string reason;
};

/// What a value is: a tensor, an integer, a boolean or a float.
using Type = std::variant<Unknown, TensorType, Expr, Condition, FloatType>;

/// An index into Graph::values.
struct ValueId {
  uint32_t index = 0;
};

struct Value {
  std::string name;
  /// What the tracer recorded. Its requires_grad means something on graph inputs only.
  Type recorded;
};

struct Graph;
struct Device {
  std::string kind;
  std::optional<int64_t> index;
};

/// A literal, a value of the graph, a nested graph or a list. Layouts and memory formats are
/// strings in PyTorch's spelling ("strided", "channels_last"); None is std::monostate.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, int64_t, double, std::complex<double>, std::string, DType,
               Device, ValueId, std::shared_ptr<const Graph>, List>
      value;
  /// For a list that stands for a dictionary.
  std::vector<std::string> keys;
};

struct NamedArgument {
  /// The name in the operator's schema. Higher-order operators bind by position.
  std::string name;
  Argument argument;
  /// Whether the traced code passed it by name.
  bool keyword = false;
};

/// One call of a module.
struct Scope {
  /// As named_modules() spells it; empty for the root.
  std::string module;
  /// An index into Model::scopes; the root is scope 0, and its own parent.
  uint32_t parent = 0;
  /// Its class, such as "torch.nn.modules.linear.Linear"; may be empty.
  std::string kind;
};

struct Node {
  /// "aten.add.Tensor", "aten.linear.default", "higher_order.cond", "_operator.mul", ...
  std::string target;
  /// In schema order. Arguments left at their default may be absent.
  std::vector<NamedArgument> arguments;
  /// One for each result; a list of tensors is spread out.
  std::vector<ValueId> outputs;
  /// The innermost module call, as an index into Model::scopes.
  uint32_t scope = 0;
  /// The model's own line, such as "modeling_llama.py:184"; may be empty.
  std::string source;
  /// Whether the operator returns its results in a list or a tuple.
  bool spread = false;
};

/// Nodes in execution order. A nested graph has values of its own.
struct Graph {
  std::vector<Value> values;
  std::vector<ValueId> inputs;
  std::vector<Node> nodes;
  std::vector<Argument> outputs;
  /// Whether it returns its one output outside a tuple.
  bool bare_output = false;
};

struct InputRole {
  enum class Kind { kUser, kParameter, kBuffer, kConstant };
  Kind kind = Kind::kUser;
  /// The name in state_dict(), or a user input's argument name.
  std::string name;
  /// The archive member that holds the data, if any. Tied parameters share it.
  std::string storage;
  /// Whether state_dict() holds it.
  bool persistent = true;
};

/// How Python calls a model.
struct Interface {
  std::vector<std::string> argument_names;
  /// The arguments that are no tensors, whose values the graph has built in.
  Argument::List constants;
  /// How its outputs are nested, as PyTorch serialises a TreeSpec.
  std::string nesting;
};

/// A traced model as a reader returns it. It holds no weights.
struct Model {
  Graph graph;
  /// One for each of graph.inputs.
  std::vector<InputRole> roles;
  std::vector<Scope> scopes{Scope{}};
  /// The symbols of the inputs, and the conditions that the tracer assumed.
  Facts facts;
  Interface interface;
};

}  // namespace preshape
