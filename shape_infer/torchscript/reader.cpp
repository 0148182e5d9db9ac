#include "shape_infer/torchscript/reader.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/import_read.h>

#include <unordered_map>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"
#include "shape_infer/torchscript/builder.h"

namespace preshape::torchscript {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;

/// What a value of a TorchScript graph stands for.
struct Item {
  enum class Kind {
    kPlain,
    kInteger,
    /// An int64 tensor of no dimensions, held as the integer in it.
    kBoxedInteger,
    kList,
    kModule,
  };
  Kind kind = Kind::kPlain;
  Argument argument;
  std::vector<Item> items;
  /// A module, and its name.
  c10::IValue object;
  std::string path;

  bool is_integer() const { return kind == Kind::kInteger || kind == Kind::kBoxedInteger; }
};
using Items = std::vector<Item>;

DType dtype_of(c10::ScalarType type) { return parse_dtype(c10::getDtypeNames(type).first); }

TensorType type_of(const at::Tensor& tensor) {
  return {Shape(tensor.sizes().begin(), tensor.sizes().end()), dtype_of(tensor.scalar_type()),
          tensor.requires_grad(), c10::DeviceTypeName(tensor.device().type(), true)};
}

std::string source_of(const jit::Node& node) {
  const jit::SourceRange range =
      node.sourceRange().findSourceRangeThatGenerated().value_or(node.sourceRange());
  return range.source() ? model_line(range.source()->text_str().str()) : "";
}

/// Follows a method's graph, and those of the methods that it calls, adding a node for each
/// operator.
class Translator {
 public:
  template <typename Example>
  Model run(const jit::Module& module, const std::vector<Example>& examples) {
    const auto forward = module.find_method("forward");
    if (!forward) throw Error("the module has no forward method");
    const auto& declared = forward->function().getSchema().arguments();
    if (declared.size() != examples.size() + 1) {
      throw Error(cat("forward takes ", declared.size() - 1, " inputs, but there are ",
                      examples.size(), " examples"));
    }
    Items inputs{{.kind = Item::Kind::kModule, .object = module._ivalue()}};
    for (size_t i = 0; i < examples.size(); ++i) {
      inputs.push_back(from_value(examples[i], {InputRole::Kind::kUser, declared[i + 1].name()}));
    }
    return builder_.finish(to_argument(call(forward->function(), inputs)));
  }

 private:
  [[noreturn]] void fail(std::string_view cause) const {
    throw Error(cat(builder_.place(), ": ", cause));
  }

  Item from_tensor(const at::Tensor& tensor, InputRole role) {
    if (!tensor.defined()) return {};
    if (role.kind == InputRole::Kind::kUser) {
      return {.argument = builder_.add_example(std::move(role.name), type_of(tensor))};
    }
    if (role.kind == InputRole::Kind::kConstant && tensor.dim() == 0 && !tensor.is_meta()) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return from_value(tensor.item(), role);
      if (tensor.scalar_type() == at::kLong) {
        return {Item::Kind::kBoxedInteger, {tensor.item<int64_t>()}};
      }
    }
    const auto [entry, added] = weights_.try_emplace(tensor.unsafeGetTensorImpl());
    if (added) entry->second = builder_.add_input(std::move(role), type_of(tensor));
    return {.argument = entry->second};
  }

  Item from_value(const TensorType& type, const InputRole& role) {
    return {.argument = builder_.add_input(role, type)};
  }

  Item from_value(const c10::IValue& value, const InputRole& role) {
    if (value.isTensor()) return from_tensor(value.toTensor(), role);
    if (value.isInt()) return {Item::Kind::kInteger, {value.toInt()}};
    if (value.isBool()) return {.argument = {value.toBool()}};
    if (value.isDouble()) return {.argument = {value.toDouble()}};
    if (value.isComplexDouble())
      return {.argument = {std::complex<double>(value.toComplexDouble())}};
    if (value.isString()) return {.argument = {value.toStringRef()}};
    if (value.isDevice()) {
      return {.argument = {Device{c10::DeviceTypeName(value.toDevice().type(), true)}}};
    }
    if (value.isObject()) return {.kind = Item::Kind::kModule, .object = value, .path = role.name};
    if (value.isNone()) return {};
    if (!value.isList() && !value.isTuple()) fail(cat("a ", value.tagKind(), " cannot be read"));
    Item list{Item::Kind::kList};
    for (const c10::IValue& item :
         value.isList() ? value.toListRef().vec() : value.toTupleRef().elements().vec()) {
      list.items.push_back(from_value(item, {role.kind, cat(role.name, '_', list.items.size())}));
    }
    return list;
  }

  Argument to_argument(const Item& item) {
    if (item.kind == Item::Kind::kBoxedInteger) {
      return builder_.add_node("aten.scalar_tensor.default",
                               {{"s", item.argument}, {"dtype", {DType::kInt64}}}, 1)[0];
    }
    if (item.kind != Item::Kind::kList) return item.argument;
    Argument::List list;
    for (const Item& element : item.items) list.push_back(to_argument(element));
    return {std::move(list)};
  }

  Item attribute(const Item& owner, const std::string& name) {
    const auto object = owner.object.toObject();
    const size_t slot = object->type()->getAttributeSlot(name);
    const auto kind =
        object->type()->is_parameter(slot) ? InputRole::Kind::kParameter : InputRole::Kind::kBuffer;
    return from_value(object->getSlot(slot),
                      {kind, owner.path.empty() ? name : cat(owner.path, '.', name)});
  }

  Item call(jit::Function& function, const Items& arguments) {
    constexpr int kMaxDepth = 200;
    if (++depth_ > kMaxDepth) fail("its calls are nested too deeply");
    const std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(function).graph();
    std::unordered_map<const jit::Value*, Item> values;
    for (size_t i = 0; i < graph->inputs().size(); ++i)
      values[graph->inputs()[i]] = arguments.at(i);
    for (const jit::Node* node : graph->nodes()) {
      Items inputs;
      for (const jit::Value* input : node->inputs()) inputs.push_back(values.at(input));
      Items results = translate(*node, std::move(inputs));
      for (size_t i = 0; i < node->outputs().size(); ++i) {
        values[node->outputs()[i]] = std::move(results.at(i));
      }
    }
    --depth_;
    return values.at(graph->outputs().at(0));
  }

  Items translate(const jit::Node& node, Items inputs) {
    switch (node.kind()) {
      case prim::Constant: {
        const std::optional<c10::IValue> value = jit::toIValue(node.output());
        return {value ? from_value(*value, {InputRole::Kind::kConstant, "constant"}) : Item{}};
      }
      case prim::GetAttr:
        return {attribute(inputs.at(0), node.s(c10::attr::name))};
      case prim::CallMethod: {
        const auto type = inputs.at(0).object.toObject()->type();
        builder_.enter(inputs[0].path);
        Item result = call(type->getMethod(node.s(c10::attr::name)), inputs);
        builder_.leave();
        return {std::move(result)};
      }
      case prim::CallFunction:
        return {call(*node.input(0)->type()->expectRef<c10::FunctionType>().function(),
                     Items(inputs.begin() + 1, inputs.end()))};
      case prim::ListConstruct:
      case prim::TupleConstruct:
      case prim::DictConstruct:
        return {{.kind = Item::Kind::kList, .items = std::move(inputs)}};
      case prim::ListUnpack:
      case prim::TupleUnpack:
        return inputs.at(0).items;
      case prim::TupleIndex:
        return {inputs.at(0).items.at(std::get<int64_t>(inputs.at(1).argument.value))};
      default:
        builder_.set_source(source_of(node));
        if (std::optional<Item> integer = integer_step(node, inputs)) return {std::move(*integer)};
        return add_operator(node, inputs);
    }
  }

  /// Keeps a size an integer while the trace boxes it, computes with it and unboxes it.
  std::optional<Item> integer_step(const jit::Node& node, const Items& inputs) {
    const std::string_view name = node.kind().toUnqualString();
    const bool unboxes = name == "Int" || name == "IntImplicit" || name == "ScalarImplicit";
    if (inputs.empty() || node.outputs().size() != 1) return std::nullopt;
    if (!inputs[0].is_integer()) {
      if (!unboxes) return std::nullopt;
      return Item{name == "ScalarImplicit" ? Item::Kind::kPlain : Item::Kind::kInteger,
                  builder_.add_node("aten.item.default", {{"self", inputs[0].argument}}, 1)[0]};
    }
    const bool boxed = node.output()->type()->kind() == c10::TypeKind::TensorType;
    const Item::Kind kind = boxed ? Item::Kind::kBoxedInteger : Item::Kind::kInteger;
    if (unboxes || node.kind() == prim::NumToTensor) return Item{kind, inputs[0].argument};
    Argument::List operands;
    std::string_view rounding;
    for (const Item& input : inputs) {
      if (const auto* text = std::get_if<std::string>(&input.argument.value)) {
        rounding = *text;
      } else if (input.is_integer()) {
        operands.push_back(input.argument);
      } else {
        return std::nullopt;
      }
    }
    const std::optional<Argument> result = builder_.add_arithmetic(name, operands, rounding);
    return result ? std::optional(Item{kind, *result}) : std::nullopt;
  }

  Items add_operator(const jit::Node& node, const Items& inputs) {
    const c10::FunctionSchema* schema = node.maybeSchema();
    if (schema == nullptr || !node.blocks().empty() || schema->is_vararg()) {
      fail(cat(node.kind().toQualString(),
               " cannot be read: only traced code can, not scripted loops and branches or Python "
               "functions"));
    }
    std::vector<NamedArgument> arguments;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const c10::Argument& declared = schema->arguments().at(i);
      c10::TypePtr type = declared.real_type();
      if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
      Argument argument = to_argument(inputs[i]);
      const auto* code = std::get_if<int64_t>(&argument.value);
      if (code != nullptr && type->kind() == c10::TypeKind::ScalarTypeType) {
        if (*code < 0 || *code >= c10::NumScalarTypes) fail(cat(*code, " is not a dtype"));
        argument = {dtype_of(static_cast<c10::ScalarType>(*code))};
      }
      arguments.push_back({declared.name(), std::move(argument)});
    }

    // A list's length shows only where it is unpacked.
    size_t count = node.outputs().size();
    const bool list = count == 1 && node.output()->type()->kind() == c10::TypeKind::ListType;
    if (list) {
      const auto& uses = node.output()->uses();
      if (uses.empty()) return {Item{}};
      if (uses[0].user->kind() != prim::ListUnpack) {
        fail(cat(node.kind().toQualString(), " gives a list whose length is not known"));
      }
      count = uses[0].user->outputs().size();
    }
    const std::string& overload = schema->overload_name();
    Items results;
    for (Argument& value :
         builder_.add_node(cat(node.kind().ns().toUnqualString(), '.', node.kind().toUnqualString(),
                               '.', overload.empty() ? "default" : overload),
                           std::move(arguments), count)) {
      const bool integer =
          !list && node.outputs()[results.size()]->type()->kind() == c10::TypeKind::IntType;
      results.push_back({integer ? Item::Kind::kInteger : Item::Kind::kPlain, std::move(value)});
    }
    return list ? Items{{.kind = Item::Kind::kList, .items = std::move(results)}} : results;
  }

  Builder builder_;
  /// Tied parameters are one tensor, and so one input.
  std::unordered_map<const void*, Argument> weights_;
  int depth_ = 0;
};

std::vector<c10::IValue> saved_examples(const std::filesystem::path& path) {
  caffe2::serialize::PyTorchStreamReader archive(path.string());
  if (archive.hasRecord("traced_inputs.pkl")) {
    const auto by_method = jit::readArchiveAndTensors("traced_inputs", "", "", std::nullopt,
                                                      std::nullopt, c10::Device(c10::kCPU), archive)
                               .toGenericDict();
    if (by_method.contains("forward")) return by_method.at("forward").toListRef().vec();
  }
  throw Error("it holds no example inputs; save the module that torch.jit.trace returns");
}

/// LibTorch's messages go on with a backtrace.
std::string first_line(const std::exception& error) {
  const std::string_view text = trim(error.what());
  return printable(text.substr(0, text.find('\n')));
}

}  // namespace
}  // namespace preshape::torchscript

namespace preshape {

Model read_torchscript(const torch::jit::Module& module,
                       const std::vector<c10::IValue>& example_inputs) {
  try {
    return torchscript::Translator().run(module, example_inputs);
  } catch (const std::exception& error) {
    throw Error(torchscript::first_line(error));
  }
}

Model read_torchscript(const torch::jit::Module& module, const std::vector<TensorType>& inputs) {
  try {
    return torchscript::Translator().run(module, inputs);
  } catch (const std::exception& error) {
    throw Error(torchscript::first_line(error));
  }
}

Model read_torchscript(const std::filesystem::path& path) {
  try {
    const std::vector<c10::IValue> examples = torchscript::saved_examples(path);
    // Not on the meta device, which would lose the constants that sizes are computed with.
    return read_torchscript(torch::jit::load(path.string(), c10::Device(c10::kCPU)), examples);
  } catch (const std::exception& error) {
    throw Error(
        cat("cannot read ", printable(path.string()), ": ", torchscript::first_line(error)));
  }
}

}  // namespace preshape
