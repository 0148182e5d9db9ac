// Shows the rules to Python, so that they can be compared with PyTorch and listed in the manual.

#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>

#include "plugin/ops/operator.h"
#include "shape_infer/pt2/reader.h"
#include "shape_infer/rules/call.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape::ops {
namespace {

bool all_bound(const std::set<std::string>& symbols, const Bindings& values) {
  return std::ranges::all_of(symbols,
                             [&](const std::string& name) { return values.contains(name); });
}

/// Null if it depends on data.
Json evaluate(const Expr& given, const Facts& facts, const Bindings& values) {
  const Expr size = facts.simplify(given);
  std::set<std::string> symbols;
  size.collect_symbols(symbols);
  return all_bound(symbols, values) ? Json(size.evaluate(values)) : Json();
}

/// A tensor is its shape, dtype and requires_grad.
Json evaluate(const Type& type, const Facts& facts, const Bindings& values) {
  if (const auto* tensor = std::get_if<TensorType>(&type)) {
    Json shape = Json::array();
    for (const Expr& size : tensor->shape) shape.push_back(evaluate(size, facts, values));
    return Json::array({shape, dtype_name(tensor->dtype), tensor->requires_grad});
  }
  if (const auto* integer = std::get_if<Expr>(&type)) return evaluate(*integer, facts, values);
  return std::holds_alternative<Unknown>(type) ? Json("unknown") : Json();
}

std::optional<Json> broken_condition(const Inference& inference, const Bindings& values) {
  for (const Condition& condition : inference.facts.assumed()) {
    std::set<std::string> symbols;
    condition.collect_symbols(symbols);
    if (all_bound(symbols, values) && !condition.evaluate(values)) {
      return Json{{"outside", condition.str()}};
    }
  }
  return std::nullopt;
}

/// A model of one call, whose tensor arguments are its inputs.
class OneCall {
 public:
  explicit OneCall(const Json& request) : growth_(request.at("growth").get<int64_t>()) {
    Node node{.target = request.at("target").get<std::string>()};
    for (const auto& [name, value] : request.at("arguments").items()) {
      node.arguments.push_back({name, argument(value)});
    }
    for (int64_t i = request.at("results").get<int64_t>(); i > 0; --i) {
      node.outputs.push_back(define(Unknown{}));
    }
    model_.graph.nodes.push_back(std::move(node));
    if (!request.at("grad_enabled").get<bool>()) {
      nest("higher_order.wrap_with_set_grad_enabled", {{"", {false}}});
    }
    if (const Json& lower = request.at("autocast"); !lower.is_null()) {
      nest("higher_order.wrap_with_autocast",
           {{"", {lower.at("device").get<std::string>()}},
            {"", {parse_dtype(lower.at("dtype").get<std::string>())}},
            {"", {true}},
            {"", {true}}});
    }
  }

  Json results() const {
    const Inference inference = infer(model_, {.rules_only = true});
    if (const auto broken = broken_condition(inference, grown_)) return *broken;
    Json types = Json::array();
    for (const ValueId output : model_.graph.nodes[0].outputs) {
      types.push_back(evaluate(inference.types[output.index], inference.facts, grown_));
    }
    return {{"results", types}};
  }

 private:
  ValueId define(Type type) {
    model_.graph.values.push_back({"", std::move(type)});
    return {static_cast<uint32_t>(model_.graph.values.size() - 1)};
  }

  Expr size(int64_t traced) {
    if (growth_ == 0 || traced < 2) return traced;
    const std::string name = cat('s', traced);
    model_.facts.declare(name, {.min = 1}, traced);
    grown_[name] = traced + growth_;
    return Expr::symbol(name);
  }

  Argument argument(const Json& json) {
    if (json.is_null()) return {};
    if (json.is_number_integer()) return {json.get<int64_t>()};
    if (json.is_string()) return {json.get<std::string>()};
    if (json.is_array()) {
      Argument::List items;
      for (const Json& item : json) items.push_back(argument(item));
      return {std::move(items)};
    }
    if (!json.is_object()) return {json.get<bool>()};
    if (json.contains("float"))
      return {std::strtod(json.at("float").get<std::string>().c_str(), nullptr)};
    if (json.contains("complex")) return {std::complex<double>()};
    if (!json.contains("dtype")) return {Device{json.at("device").get<std::string>()}};
    const DType dtype = parse_dtype(json.at("dtype").get<std::string>());
    if (!json.contains("shape")) return {dtype};
    TensorType tensor{
        {}, dtype, json.at("requires_grad").get<bool>(), json.at("device").get<std::string>()};
    for (const int64_t traced : json.at("shape").get<std::vector<int64_t>>())
      tensor.shape.push_back(size(traced));
    model_.graph.inputs.push_back(define(std::move(tensor)));
    return {model_.graph.inputs.back()};
  }

  /// Moves the node into a nested graph, which a node of `target` calls.
  void nest(const std::string& target, std::vector<NamedArgument> arguments) {
    auto inner = std::make_shared<Graph>(model_.graph);
    for (const ValueId output : inner->nodes[0].outputs) inner->outputs.push_back({output});
    arguments.push_back({"", {inner}});
    for (const ValueId input : inner->inputs) arguments.push_back({"", {input}});
    model_.graph.nodes[0].target = target;
    model_.graph.nodes[0].arguments = std::move(arguments);
  }

  Model model_;
  int64_t growth_;
  Bindings grown_;
};

/// Infers one call by its rule alone. If the request's "growth" is not 0, sizes from 2 on are
/// symbols, and the results are those for sizes that much larger.
std::string infer_call(const std::string& request) {
  const Json json = parse_json(request);
  try {
    return one_line(OneCall(json).results());
  } catch (const rules::Refusal& error) {
    return one_line({{"refused", error.what()}});
  } catch (const Error& error) {
    return one_line({{"rejected", error.what()}});
  }
}

/// Infers every value of an archive, by name. `sizes` has those of all its inputs, end to end.
std::string infer_values(const std::string& path, const std::vector<int64_t>& sizes,
                         bool rules_only) {
  const Model model = read_model(std::filesystem::path(path));
  const Inference inference = infer(model, {.rules_only = rules_only});
  Bindings values;
  size_t next = 0;
  for (size_t i = 0; i < model.roles.size(); ++i) {
    const auto* input = std::get_if<TensorType>(&inference.types[model.graph.inputs[i].index]);
    if (input == nullptr || model.roles[i].kind != InputRole::Kind::kUser) continue;
    for (const Expr& size : input->shape) {
      if (next == sizes.size()) throw Error("the model's inputs have more sizes than were given");
      if (size.as_symbol()) values.emplace(*size.as_symbol(), sizes[next]);
      ++next;
    }
  }
  if (const auto broken = broken_condition(inference, values)) return one_line(*broken);
  Json::object_t types;
  for (size_t i = 0; i < inference.types.size(); ++i) {
    types.emplace_back(model.graph.values[i].name,
                       evaluate(inference.types[i], inference.facts, values));
  }
  return one_line({{"values", std::move(types)}});
}

/// The family of each operator that has a rule.
std::string operators() {
  Json::object_t families;
  for (const auto& [name, entry] : rules::Registry::instance().operators()) {
    families.emplace_back(name, entry.family);
  }
  return one_line(families);
}

}  // namespace

PRESHAPE_OP(infer_call, "(str request) -> str")
PRESHAPE_OP(infer_values, "(str path, int[] sizes, bool rules_only) -> str")
PRESHAPE_OP(operators, "() -> str")

}  // namespace preshape::ops
