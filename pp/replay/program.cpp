#include "pp/replay/program.h"

#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <numeric>

#include "pp/replay/python_operators.h"
#include "pp/tensors.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

using c10::IValue;
using Values = Program::Values;
using Stack = std::vector<IValue>;
using Reader = std::function<IValue(const Values&)>;
using Operation = std::function<Stack(const Values&)>;

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

/// Gives a value the type that the schema asks for, as the Python bindings would.
IValue coerce(IValue value, const c10::TypePtr& wanted) {
  const c10::TypePtr type = without_optional(wanted);
  if (value.isScalar() && type->kind() == c10::TypeKind::TensorType) {
    return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  if (value.isScalar() && type->kind() == c10::TypeKind::FloatType) {
    return value.toScalar().toDouble();
  }
  return value;
}

IValue enumerator(const std::string& name, c10::TypeKind kind) {
  static const std::map<std::string, IValue> known = {
      {"strided", c10::kStrided},
      {"contiguous_format", c10::MemoryFormat::Contiguous},
      {"preserve_format", c10::MemoryFormat::Preserve},
      {"channels_last", c10::MemoryFormat::ChannelsLast},
      {"channels_last_3d", c10::MemoryFormat::ChannelsLast3d}};
  if (kind == c10::TypeKind::StringType || kind == c10::TypeKind::AnyType) return name;
  if (!known.contains(name))
    throw Error(cat("the argument ", printable(name), " is not supported"));
  return known.at(name);
}

c10::Device place(const Device& named, const Placement& placement) {
  return named.kind == placement.traced ? placement.device : c10::Device(named.kind);
}

IValue literal(const Argument& argument, const c10::TypePtr& type, const Placement& placement) {
  const auto& value = argument.value;
  if (std::holds_alternative<std::monostate>(value)) return {};
  if (const auto* flag = std::get_if<bool>(&value)) return *flag;
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  if (const auto* real = std::get_if<double>(&value)) return *real;
  if (const auto* z = std::get_if<std::complex<double>>(&value)) return c10::complex<double>(*z);
  if (const auto* dtype = std::get_if<DType>(&value)) return scalar_type(*dtype);
  if (const auto* device = std::get_if<Device>(&value)) return place(*device, placement);
  if (const auto* text = std::get_if<std::string>(&value)) {
    return enumerator(*text, without_optional(type)->kind());
  }
  throw Error("a nested graph is not expected here");
}

Reader reader_of(const Argument& argument, const c10::TypePtr& type, const Placement& placement) {
  if (const auto* id = std::get_if<ValueId>(&argument.value)) {
    return [index = id->index, type](const Values& values) { return coerce(values[index], type); };
  }
  const auto list_type = without_optional(type)->cast<c10::ListType>();
  const auto* list = std::get_if<Argument::List>(&argument.value);
  if (list == nullptr && (!list_type || std::holds_alternative<std::monostate>(argument.value))) {
    return
        [value = coerce(literal(argument, type, placement), type)](const Values&) { return value; };
  }
  if (!list_type) throw Error("a list is not expected here");
  std::vector<Reader> items;
  // A lone integer stands for a list of it, as in `dim=1`.
  for (const Argument& item : list ? *list : Argument::List{argument}) {
    items.push_back(reader_of(item, list_type->getElementType(), placement));
  }
  return [items, item_type = list_type->getElementType()](const Values& values) {
    c10::impl::GenericList made(item_type);
    for (const Reader& item : items) made.push_back(item(values));
    return IValue(made);
  };
}

/// The node's arguments from `first` on, with lists spread out and no schema to follow.
Operation untyped(const Node& node, size_t first, const Placement& placement) {
  std::vector<Reader> readers;
  for (size_t i = first; i < node.arguments.size(); ++i) {
    const Argument& argument = node.arguments[i].argument;
    const auto* list = std::get_if<Argument::List>(&argument.value);
    for (const Argument& item : list ? *list : Argument::List{argument}) {
      readers.push_back(reader_of(item, c10::AnyType::get(), placement));
    }
  }
  return [readers](const Values& values) {
    Stack stack;
    for (const Reader& read : readers) stack.push_back(read(values));
    return stack;
  };
}

Operation dispatched(const Node& node, const Placement& placement) {
  // What crosses a boundary, or comes from another device's kernel, may have other strides than it
  // was traced with. reshape is a view wherever view would have worked.
  const bool view = node.target == "aten.view.default";
  std::string name = view ? "aten.reshape.default" : node.target;
  const std::string overload = name.substr(name.rfind('.') + 1);
  name.resize(std::min(name.size(), name.rfind('.')));
  if (const size_t dot = name.find('.'); dot != std::string::npos) name.replace(dot, 1, "::");
  const auto handle =
      c10::Dispatcher::singleton().findSchema({name, overload == "default" ? "" : overload});
  if (!handle) throw Error("LibTorch has no such operator; load the library that defines it");
  std::vector<Reader> readers;
  for (const c10::Argument& formal : handle->schema().arguments()) {
    const std::string wanted = view && formal.name() == "shape" ? "size" : formal.name();
    const auto given = std::ranges::find(node.arguments, wanted, &NamedArgument::name);
    if (given != node.arguments.end()) {
      readers.push_back(reader_of(given->argument, formal.type(), placement));
    } else if (formal.default_value()) {
      readers.emplace_back([value = *formal.default_value()](const Values&) { return value; });
    } else {
      throw Error(cat("the argument ", wanted, " is missing"));
    }
  }
  return [handle = *handle, readers](const Values& values) {
    Stack stack;
    for (const Reader& read : readers) stack.push_back(read(values));
    handle.callBoxed(stack);
    return stack;
  };
}

/// Runs the graph in the node's argument `index` on its arguments from `first_operand` on.
Operation nested(const Node& node, size_t index, size_t first_operand, const Placement& placement) {
  const auto graph =
      std::get<std::shared_ptr<const Graph>>(node.arguments.at(index).argument.value);
  std::vector<uint32_t> nodes(graph->nodes.size());
  std::iota(nodes.begin(), nodes.end(), 0);
  return [graph, program = Program(*graph, nodes, graph->outputs, placement),
          operands = untyped(node, first_operand, placement)](const Values& outer) {
    const Stack stack = operands(outer);
    Values inner(graph->values.size());
    for (size_t i = 0; i < graph->inputs.size(); ++i) inner[graph->inputs[i].index] = stack.at(i);
    return program.run(std::move(inner));
  };
}

Operation with_autocast(const Node& node, const Placement& placement) {
  const auto argument = [&](size_t i) -> const auto& {
    return node.arguments.at(i).argument.value;
  };
  const c10::DeviceType kind = place({std::get<std::string>(argument(0))}, placement).type();
  const auto* dtype = std::get_if<DType>(&argument(1));
  return [kind, enabled = std::get<bool>(argument(2)),
          dtype = dtype ? std::optional(scalar_type(*dtype)) : std::nullopt,
          body = nested(node, 4, 5, placement)](const Values& values) {
    namespace autocast = at::autocast;
    const bool was_enabled = autocast::is_autocast_enabled(kind);
    const at::ScalarType old_dtype = autocast::get_autocast_dtype(kind);
    autocast::increment_nesting();
    const auto restore = c10::make_scope_exit([&] {
      if (autocast::decrement_nesting() == 0) autocast::clear_cache();
      autocast::set_autocast_enabled(kind, was_enabled);
      autocast::set_autocast_dtype(kind, old_dtype);
    });
    autocast::set_autocast_enabled(kind, enabled);
    autocast::set_autocast_dtype(kind, dtype.value_or(old_dtype));
    return body(values);
  };
}

Operation operation_of(const Node& node, const Placement& placement) {
  if (node.target == "higher_order.wrap_with_autocast") return with_autocast(node, placement);
  if (node.target == "higher_order.wrap_with_set_grad_enabled") {
    return [enabled = std::get<bool>(node.arguments.at(0).argument.value),
            body = nested(node, 1, 2, placement)](const Values& values) {
      const c10::AutoGradMode mode(enabled);
      return body(values);
    };
  }
  if (node.target == "higher_order.cond") {
    return [test = reader_of(node.arguments.at(0).argument, c10::TensorType::get(), placement),
            yes = nested(node, 1, 3, placement),
            no = nested(node, 2, 3, placement)](const Values& values) {
      return (test(values).toTensor().is_nonzero() ? yes : no)(values);
    };
  }
  if (const PythonOperator apply = find_python_operator(node.target)) {
    return [apply, operands = untyped(node, 0, placement)](const Values& values) {
      std::vector<c10::Scalar> scalars;
      for (const IValue& operand : operands(values)) scalars.push_back(operand.toScalar());
      return Stack{apply(scalars)};
    };
  }
  return dispatched(node, placement);
}

/// Adds the values in `argument` that are not yet `seen` to `found`.
void note_uses(const Argument& argument, std::vector<bool>& seen, std::vector<ValueId>& found) {
  if (const auto* list = std::get_if<Argument::List>(&argument.value)) {
    for (const Argument& item : *list) note_uses(item, seen, found);
  } else if (const auto* id = std::get_if<ValueId>(&argument.value); id && !seen.at(id->index)) {
    seen[id->index] = true;
    found.push_back(*id);
  }
}

}  // namespace

Program::Program(const Graph& graph, const std::vector<uint32_t>& nodes,
                 const std::vector<Argument>& results, const Placement& placement)
    : instructions_(nodes.size()) {
  std::vector<bool> seen(graph.values.size());
  std::vector<ValueId> kept;
  for (const Argument& result : results) {
    note_uses(result, seen, kept);
    results_.push_back(reader_of(result, c10::AnyType::get(), placement));
  }
  for (size_t i = nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes.at(nodes[i]);
    Instruction& instruction = instructions_[i];
    instruction.where = printable(cat(node.target, node.source.empty() ? "" : " at ", node.source));
    try {
      instruction.call = operation_of(node, placement);
    } catch (const std::exception& error) {
      throw Error(cat("cannot replay ", instruction.where, ": ", message_of(error)));
    }
    instruction.outputs = node.outputs;
    for (const ValueId output : node.outputs) note_uses({output}, seen, instruction.last_uses);
    for (const auto& each : node.arguments) note_uses(each.argument, seen, instruction.last_uses);
  }
}

std::vector<IValue> Program::run(Values values) const {
  for (const Instruction& instruction : instructions_) {
    auto output = instruction.outputs.begin();
    const auto keep = [&](const IValue& value) {
      if (output != instruction.outputs.end()) values[(output++)->index] = value;
    };
    try {
      for (const IValue& result : instruction.call(values)) {
        for (const IValue& item :
             result.isList() ? result.toListRef() : c10::ArrayRef(&result, 1)) {
          keep(item);
        }
      }
    } catch (const std::exception& error) {
      throw Error(cat(instruction.where, ": ", message_of(error)));
    }
    for (const ValueId id : instruction.last_uses) values[id.index] = IValue();
  }
  Stack results;
  for (const Reader& read : results_) results.push_back(read(values));
  return results;
}

}  // namespace preshape::pp
