#include "shape_infer/modules/python.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <span>

#include "shape_infer/modules/layers.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

std::string in_quotes(std::string_view text) {
  std::string made = "'";
  for (const unsigned char c : text) {
    constexpr std::string_view kDigits = "0123456789abcdef";
    const bool plain = c >= ' ' && c != '\'' && c != '\\';
    made += plain ? cat(static_cast<char>(c)) : cat("\\x", kDigits[c >> 4U], kDigits[c & 15U]);
  }
  return made + '\'';
}

std::string real(double value) {
  if (std::isnan(value)) return "math.nan";
  if (std::isinf(value)) return value > 0 ? "math.inf" : "-math.inf";
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), value).ptr);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

bool is_identifier(std::string_view name) {
  constexpr std::string_view kReserved =
      " False None True and as assert async await break class continue def del elif else except "
      "finally for from global if import in is lambda nonlocal not or pass raise return try while "
      "with yield ";
  const auto letter = [](unsigned char c) {
    return c < 0x80 && (std::isalnum(c) != 0 || c == '_');
  };
  return !name.empty() && std::ranges::all_of(name, letter) && std::isdigit(name[0]) == 0 &&
         kReserved.find(cat(' ', name, ' ')) == std::string_view::npos;
}

std::string attribute(std::string owner, std::string_view path) {
  for (size_t start = 0, end = 0; start < path.size(); start = end + 1) {
    end = std::min(path.find('.', start), path.size());
    const std::string_view name = path.substr(start, end - start);
    owner = is_identifier(name) ? cat(owner, '.', name)
                                : cat("getattr(", owner, ", ", in_quotes(name), ')');
  }
  return owner;
}

std::string operator_name(std::string_view target) {
  for (const std::string_view package : {"torch", "math", "_operator"}) {
    if (const auto rest = below(package, target); !rest.empty()) {
      return attribute(std::string(package), rest);
    }
  }
  return attribute("torch.ops", target);
}

std::string tuple_of(const std::vector<std::string>& items) {
  return cat('(', join(items), items.size() == 1 ? ",)" : ")");
}

/// What all functions of a stage go by.
struct Context {
  const Flow& flow;
  const Segment& stage;
  const Modes& modes;
  const Outline& outline;
  std::set<std::string>& operators;
};

/// Writes one function. It numbers its values by their first appearance.
class Function {
 public:
  /// `prefix` tells a nested function's names from those around it.
  Function(const Context& context, std::string prefix, size_t depth)
      : context_(context), prefix_(std::move(prefix)), depth_(depth) {}

  /// Returns the text after the function's name. `variants` is filled in for the calls in it.
  std::string of_call(const ModuleCall& call, bool root, const std::vector<size_t>& variants) {
    const Outline& outline = context_.outline;
    const std::string& module = context_.flow.model().scopes[call.scope].module;
    std::vector<std::string> formals = {"self"};
    if (root) formals.emplace_back("device");
    for (const ValueId value : call.arguments) formals.push_back(name(value));
    for (size_t i = 0; i < call.keywords.size(); ++i) {
      formals.push_back(names_[call.keywords[i].index] = cat("given", i));
    }
    if (call.needs_device && !root) formals.emplace_back("device");
    for (const ValueId value : call.weights) {
      names_[value.index] = attribute("self", below(module, outline.weights.at(value.index)));
    }
    add_sizes(call);
    for (const ValueId value : root ? context_.stage.written : std::vector<ValueId>()) {
      line(cat(name(value), " = ", name(value), ".clone()"));
    }
    std::vector<Argument> results;
    results.reserve(call.results.size());
    for (const ValueId value : call.results) results.push_back({value});
    find_last_uses(call, root ? outline.outputs : results);
    for (size_t i = 0; i < call.steps.size(); ++i) {
      const auto [is_call, index] = call.steps[i];
      is_call ? add_call(outline.calls[index], module, variants[index])
              : add_node(outline.nodes[index]);
      if (!dying_[i].empty()) line(cat("del ", join(names(dying_[i]))));
    }
    std::vector<std::string> texts;
    const bool sends = root && !context_.stage.sent.empty();
    for (const Argument& result : root ? outline.outputs : results) {
      texts.push_back(text(result) + (sends ? ".contiguous()" : ""));
    }
    line(cat("return ", root || texts.size() > 1 ? tuple_of(texts)
                        : texts.empty()          ? "None"
                                                 : texts[0]));
    return cat('(', join(formals), "):\n", text_);
  }

 private:
  std::string of_graph(const Graph& graph) {
    nested_ = true;
    const std::vector<std::string> formals = names(graph.inputs);
    for (const Node& node : graph.nodes) {
      if (!is_annotation(node)) add_node(node);
    }
    std::vector<std::string> results;
    results.reserve(graph.outputs.size());
    for (const Argument& output : graph.outputs) results.push_back(text(output));
    line(cat("return ", graph.bare_output && results.size() == 1 ? results[0] : tuple_of(results)));
    return cat('(', join(formals), "):\n", text_);
  }

  void line(const std::string& text) { text_ += cat(std::string(4 * depth_, ' '), text, '\n'); }

  const std::string& name(ValueId value) {
    return names_.try_emplace(value.index, cat(prefix_, names_.size())).first->second;
  }

  std::vector<std::string> names(const std::vector<ValueId>& values) {
    std::vector<std::string> found;
    found.reserve(values.size());
    for (const ValueId value : values) found.push_back(name(value));
    return found;
  }

  void add_sizes(const ModuleCall& call) {
    std::set<std::string> symbols;
    for (const StageSize& each : call.sizes) each.size.collect_symbols(symbols);
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      const auto* type = std::get_if<TensorType>(&context_.outline.types[call.arguments[i].index]);
      for (size_t dim = 0; type != nullptr && dim < type->shape.size(); ++dim) {
        if (!symbols.contains(size_symbol(i, dim))) continue;
        line(cat(size_symbol(i, dim), " = ", name(call.arguments[i]), ".size(", dim, ')'));
      }
    }
    for (const auto& [value, size] : call.sizes) names_[value.index] = size.str();
  }

  /// Python would keep every activation until the function returns.
  void find_last_uses(const ModuleCall& call, const std::vector<Argument>& results) {
    const Outline& outline = context_.outline;
    std::set<uint32_t> kept;
    for (const auto& [index, name] : names_) kept.insert(index);
    for (const Argument& result : results) {
      for_each_value(result, [&](ValueId value) { kept.insert(value.index); });
    }
    dying_.resize(call.steps.size());
    for (size_t i = call.steps.size(); i-- > 0;) {
      const auto use = [&](ValueId value) {
        if (kept.insert(value.index).second) dying_[i].push_back(value);
      };
      const auto [is_call, index] = call.steps[i];
      if (is_call) {
        std::ranges::for_each(outline.calls[index].arguments, use);
      } else {
        for_each_value(outline.nodes[index], use);
      }
    }
  }

  std::string text(const Argument& argument, std::string_view formal = {}) {
    const auto& value = argument.value;
    if (const auto* id = std::get_if<ValueId>(&value)) return name(*id);
    if (const auto* list = std::get_if<Argument::List>(&value)) {
      std::vector<std::string> items;
      for (const Argument& item : *list) {
        items.push_back(
            cat(argument.keys.empty() ? "" : in_quotes(argument.keys[items.size()]) + ": ",
                text(item)));
      }
      return argument.keys.empty() ? cat('[', join(items), ']') : cat('{', join(items), '}');
    }
    if (const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&value)) {
      std::string function = cat(prefix_, "graph", graphs_++);
      line(cat("def ", function, Function(context_, function + '_', depth_ + 1).of_graph(**graph)));
      return function;
    }
    const auto* device = std::get_if<Device>(&value);
    if (device != nullptr && device->kind == context_.outline.device) return "device";
    if (const auto* word = std::get_if<std::string>(&value)) {
      if (formal == "layout" || formal == "memory_format") return attribute("torch", *word);
      if (word->starts_with("torch.ops.")) return operator_name(*word);
    }
    return python_literal(argument);
  }

  void assign(const std::vector<ValueId>& values, bool spread, const std::string& expression,
              const std::string& source = "") {
    const std::string comment = source.empty() ? "" : cat("  # ", printable(source));
    if (values.empty()) return line(expression + comment);
    line(cat(spread ? tuple_of(names(values)) : name(values[0]), " = ", expression, comment));
  }

  void add_call(const ModuleCall& call, const std::string& caller, size_t variant) {
    std::vector<std::string> arguments = names(call.arguments);
    for (size_t i = 0; i < call.keywords.size(); ++i) {
      arguments.push_back(cat("given", i, '=', name(call.keywords[i])));
    }
    if (call.needs_device) arguments.emplace_back("device=device");
    if (variant > 0) arguments.push_back(cat("variant=", variant));
    const std::string& module = context_.flow.model().scopes[call.scope].module;
    assign(call.results, call.results.size() > 1,
           cat(attribute("self", below(caller, module)), '(', join(arguments), ')'));
  }

  std::vector<std::string> arguments_of(const Node& node) {
    const std::optional<ModeSwitch> mode = context_.modes.switch_of(node);
    const bool autocast = node.target == kEnterAutocast || node.target.ends_with("with_autocast");
    std::vector<std::string> texts;
    for (const auto& [formal, argument, keyword] : node.arguments) {
      std::string given = text(argument, formal);
      if (mode && mode->argument == texts.size()) {
        given = cat(text(mode->training), " if self.training else ", text(mode->evaluating));
      }
      if (autocast && texts.empty() && given == in_quotes(context_.outline.device))
        given = "device.type";
      if (keyword) {
        given = is_identifier(formal) ? cat(formal, '=', given)
                                      : cat("**{", in_quotes(formal), ": ", given, '}');
      }
      texts.push_back(std::move(given));
    }
    return texts;
  }

  /// What is received, or comes from another device's kernel, may have other strides than it was
  /// traced with. reshape is a view wherever view would have worked, but its copy would lose a
  /// write.
  bool may_reshape(const Node& node) const {
    if (node.target != "aten.view.default" || node.arguments.size() != 2 ||
        node.arguments[1].keyword)
      return false;
    const uint32_t value = node.outputs.at(0).index;
    return context_.stage.written.empty() || (value < context_.flow.model().graph.values.size() &&
                                              !context_.flow.effects().last_write({value}));
  }

  /// A tensor's method costs the host less than the operator's call, and these mean the same.
  bool is_method(const Node& node) const {
    constexpr std::string_view kMethods =
        " add.Tensor contiguous.default div.Tensor expand.default matmul.default mean.dim "
        "mul.Tensor "
        "neg.default permute.default pow.Tensor_Scalar reshape.default rsqrt.default sub.Tensor "
        "to.dtype transpose.int unsqueeze.default view.default ";
    if (nested_ || aten_name(node).empty() || node.arguments.empty() ||
        std::ranges::any_of(node.arguments, &NamedArgument::keyword) ||
        kMethods.find(cat(' ', below("aten", node.target), ' ')) == std::string_view::npos) {
      return false;
    }
    const auto* self = std::get_if<ValueId>(&node.arguments[0].argument.value);
    return self != nullptr &&
           std::holds_alternative<TensorType>(context_.outline.types[self->index]);
  }

  void add_node(const Node& node) {
    if (node.target == kLeaveRegion) {
      if (text_.ends_with(":\n")) line("pass");
      --depth_;
      return;
    }
    const std::vector<std::string> arguments = arguments_of(node);
    if (node.target == kEnterAutocast || node.target == kEnterGradMode) {
      const char* manager = node.target == kEnterAutocast ? "autocast" : "set_grad_enabled";
      line(cat("with torch.", manager, '(', join(arguments), "):"));
      ++depth_;
    } else if (node.target == kRename) {
      assign(node.outputs, false, arguments[0]);
    } else if (node.target == "aten.copy_.default" && node.outputs.empty() &&
               arguments.size() == 2) {
      // As an update of running statistics does, this leaves the version that autograd saved.
      line(cat(arguments[0], ".data.copy_(", arguments[1], ".detach())"));
    } else if (is_method(node)) {
      const std::string_view method = may_reshape(node) ? "reshape" : aten_name(node);
      assign(node.outputs, false,
             cat(arguments[0], '.', method, '(', join(std::span(arguments).subspan(1)), ')'),
             node.source);
    } else {
      const std::string target =
          operator_name(may_reshape(node) ? "aten.reshape.default" : node.target);
      context_.operators.insert(target);
      const bool spread = node.spread || node.target.starts_with("higher_order.");
      const std::string call = cat(target, '(', join(arguments), ')');
      assign(node.outputs, spread, spread ? cat("spread(", call, ')') : call, node.source);
    }
  }

  const Context& context_;
  std::string prefix_;
  size_t depth_;
  std::string text_;
  std::map<uint32_t, std::string> names_;
  /// By step.
  std::vector<std::vector<ValueId>> dying_;
  size_t graphs_ = 0;
  /// Whether its values are those of a nested graph, and not the outline's.
  bool nested_ = false;
};

/// A module that was called in several ways gets a method for each.
std::string source_of(const std::vector<std::string>& variants) {
  if (variants.size() == 1) return "def forward" + variants[0];
  std::string text =
      "def forward(self, *args, variant=0, **kwargs):\n"
      "    return getattr(self, f'_variant{variant}')(*args, **kwargs)\n";
  for (size_t i = 0; i < variants.size(); ++i) text += cat("def _variant", i, variants[i]);
  return text;
}

}  // namespace

std::string python_literal(const Argument& argument) {
  const auto& value = argument.value;
  if (std::holds_alternative<std::monostate>(value)) return "None";
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  if (const auto* integer = std::get_if<int64_t>(&value)) return cat(*integer);
  if (const auto* number = std::get_if<double>(&value)) return real(*number);
  if (const auto* z = std::get_if<std::complex<double>>(&value)) {
    return cat("complex(", real(z->real()), ", ", real(z->imag()), ')');
  }
  if (const auto* word = std::get_if<std::string>(&value)) return in_quotes(*word);
  if (const auto* dtype = std::get_if<DType>(&value)) return cat("torch.", dtype_name(*dtype));
  if (const auto* device = std::get_if<Device>(&value)) {
    return cat("torch.device(", in_quotes(device->kind),
               device->index ? cat(", ", *device->index) : "", ')');
  }
  const auto* list = std::get_if<Argument::List>(&value);
  if (list == nullptr) throw Error("a value of the graph is not expected here");
  std::vector<std::string> items;
  for (const Argument& item : *list) items.push_back(python_literal(item));
  return cat('[', join(items), ']');
}

PythonStage python_stage(const Flow& flow, const Segment& stage, const Modes& modes) {
  const Outline outline = outline_of(flow, stage);
  PythonStage made;
  const Context context{flow, stage, modes, outline, made.operators};
  std::map<std::string, std::vector<std::string>> bodies;
  std::vector<size_t> variants(outline.calls.size());
  for (size_t i = outline.calls.size(); i-- > 0;) {
    const ModuleCall& call = outline.calls[i];
    const Scope& scope = flow.model().scopes[call.scope];
    const std::string body = Function(context, "x", 1).of_call(call, i == 0, variants);
    std::vector<std::string>& known = bodies[scope.module];
    variants[i] = std::ranges::find(known, body) - known.begin();
    if (variants[i] == known.size()) known.push_back(body);
    auto [entry, first] = made.modules.try_emplace(scope.module);
    PythonModule& module = entry->second;
    if (first) module.training = modes.exported_training();
    module.name = printable(scope.kind.substr(scope.kind.rfind('.') + 1));
    module.constructor = known.size() == 1 ? plain_layer(outline, call, scope) : "";
    module.source = i == 0 ? "def _run" + body : source_of(known);
    for (const auto [is_call, index] : call.steps) {
      const auto mode = is_call ? std::nullopt : modes.switch_of(outline.nodes[index]);
      if (mode) module.training = mode->traced;
    }
  }
  return made;
}

}  // namespace preshape
