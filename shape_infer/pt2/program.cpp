// An ExportedProgram: its signature, around the graph.
#include <algorithm>

#include "shape_infer/pt2/graph_reader.h"
#include "shape_infer/pt2/reader.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using namespace pt2;
using Kind = InputRole::Kind;

constexpr int64_t kSchemaMajor = 8;

class ProgramReader {
 public:
  ProgramReader(Element program, const StoredTensors& stored)
      : program_(program), graph_(at(at(program, "graph_module"), "graph")), stored_(stored) {}

  Model read() {
    const Element signature = at(at(program_, "graph_module"), "signature");
    for (const Element spec : items(at(signature, "input_specs"))) add_input(spec);
    model_.facts = symbols_.facts(program_);
    model_.graph = reader_.read(graph_);
    for (size_t input = 0; input < model_.roles.size(); ++input) {
      Value& value = model_.graph.values[model_.graph.inputs[input].index];
      if (auto* tensor = std::get_if<TensorType>(&value.recorded)) {
        const auto found = stored_.find(model_.roles[input].name);
        if (model_.roles[input].kind == Kind::kParameter && found != stored_.end()) {
          tensor->requires_grad = found->second.requires_grad && is_differentiable(tensor->dtype);
        }
        for (const Expr& size : tensor->shape) {
          if (!model_.facts.hint(size)) throw Error("the shape of a weight depends on data");
        }
        continue;
      }
      const auto* unknown = std::get_if<Unknown>(&value.recorded);
      throw Error(cat("the input ", printable(value.name), " is not a supported tensor",
                      unknown == nullptr || unknown->reason.empty() ? "" : ": " + unknown->reason));
    }
    sort_outputs(items(at(signature, "output_specs")));
    read_interface();
    return std::move(model_);
  }

 private:
  void read_interface() {
    const auto calls = find(at(program_, "graph_module"), "module_call_graph");
    if (!calls || items(*calls).size() == 0) return;
    const auto signature = find(*items(*calls).begin(), "signature");
    if (!signature) return;
    model_.interface.nesting = text_of(at(*signature, "out_spec"));
    if (const auto names = find(*signature, "forward_arg_names")) {
      for (const Element name : items(*names)) {
        model_.interface.argument_names.emplace_back(text_of(name));
      }
    }
  }

  void add_input(Element spec) {
    const auto [tag, content] = choice(spec);
    if (tag == "parameter") {
      add_weight(Kind::kParameter, content, "parameter_name");
    } else if (tag == "buffer") {
      add_weight(Kind::kBuffer, content, "buffer_name");
    } else if (tag == "tensor_constant") {
      add_weight(Kind::kConstant, content, "tensor_constant_name");
    } else if (tag == "constant_input") {
      symbols_.add_input(text_of(at(content, "name")), std::nullopt);
      model_.interface.constants.push_back(reader_.argument(at(content, "value")));
    } else if (tag == "user_input") {
      add_user_input(at(content, "arg"));
    } else if (tag != "custom_obj") {
      throw Error(cat("inputs of the kind ", printable(tag), " are not supported"));
    }
  }

  void add_user_input(Element argument) {
    const auto [tag, content] = choice(argument);
    if (tag.starts_with("as_sym_")) {
      throw Error(
          "a dynamic number among the model's inputs is not supported, because a plan is "
          "bound from tensor shapes; pass a tensor, or export the number as a constant");
    }
    if (tag != "as_tensor") {
      symbols_.add_input({}, std::nullopt);
      return;
    }
    const std::string_view name = text_of(at(content, "name"));
    symbols_.add_input(name, at(at(at(graph_, "tensor_values"), name), "sizes"));
    reader_.add_input(name);
    model_.roles.push_back({Kind::kUser, std::string(name)});
  }

  void add_weight(Kind kind, Element spec, std::string_view name_field) {
    const std::string_view placeholder = text_of(at(at(spec, "arg"), "name"));
    reader_.add_input(placeholder);
    InputRole& role =
        model_.roles.emplace_back(InputRole{kind, std::string(text_of(at(spec, name_field)))});
    const auto persistent = find(spec, "persistent");
    role.persistent = kind != Kind::kConstant && (!persistent || boolean_of(*persistent));
    const auto found = stored_.find(role.name);
    if (found != stored_.end()) role.storage = found->second.member;
  }

  /// Keeps the user's outputs, and turns the others into writes.
  void sort_outputs(simdjson::dom::array specs) {
    Graph& graph = model_.graph;
    if (specs.size() != graph.outputs.size()) throw Error("the signature lacks some outputs");
    std::vector<Argument> results = std::exchange(graph.outputs, {});
    auto result = results.begin();
    for (const Element spec : specs) {
      Argument& value = *result++;
      const auto [tag, content] = choice(spec);
      if (tag == "user_output" || tag == "loss_output") {
        graph.outputs.push_back(std::move(value));
        continue;
      }
      if (!tag.ends_with("_mutation") || !std::holds_alternative<ValueId>(value.value)) {
        throw Error(cat("outputs of the kind ", printable(tag), " are not supported"));
      }
      const std::string_view name =
          text_of(at(content, cat(tag.substr(0, tag.size() - 8), "name")));
      const auto role = std::ranges::find(model_.roles, name, &InputRole::name);
      if (role == model_.roles.end()) throw Error(cat("there is no input ", printable(name)));
      const ValueId target = graph.inputs[role - model_.roles.begin()];
      graph.nodes.push_back({"aten.copy_.default", {{"self", {target}}, {"src", value}}});
    }
  }

  Element program_;
  Element graph_;
  const StoredTensors& stored_;
  Model model_;
  Symbols symbols_;
  Scopes scopes_{model_.scopes};
  GraphReader reader_{symbols_, scopes_};
};

}  // namespace

Model parse_program(const std::string& text, const StoredTensors& stored) {
  simdjson::dom::parser parser;
  const Element program = parse_json(parser, text);
  const int64_t major = integer_of(at(at(program, "schema_version"), "major"));
  if (major != kSchemaMajor) {
    throw Error(cat("it uses export schema ", major, ", but this release reads schema ",
                    kSchemaMajor, ", which PyTorch 2.10 and later write"));
  }
  return ProgramReader(program, stored).read();
}

}  // namespace preshape
