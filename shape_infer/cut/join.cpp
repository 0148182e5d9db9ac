// A model that is already split: each stage's inputs are checked against its neighbour's outputs.
#include <algorithm>

#include "shape_infer/cut/needs.h"
#include "shape_infer/cut/planner.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

class Joiner {
 public:
  void add(Model& model, bool last, bool rules_only) {
    const size_t stage = plan_.stages.size();
    const std::vector<ValueId> inputs = user_inputs(model);
    const std::vector<TensorSpec> sent =
        stage == 0 ? std::vector<TensorSpec>() : plan_.boundaries.back();
    if (inputs.size() < sent.size()) {
      throw Error(cat("it has ", inputs.size(), " inputs, but stage ", stage - 1, " has ",
                      sent.size(), " outputs"));
    }
    const auto type_of = [&](size_t i) -> TensorType& {
      return std::get<TensorType>(model.graph.values[inputs[i].index].recorded);
    };
    renamed_.clear();
    for (size_t i = 0; i < sent.size(); ++i) {
      solve_sizes(type_of(i).shape, sent[i].shape);
      // The stage was traced alone, so only its neighbour knows this.
      type_of(i).requires_grad = sent[i].requires_grad;
    }
    for (const auto& [name, range] : model.facts.ranges()) {
      if (renamed_.contains(name) || !model.facts.traced(name)) continue;
      const std::string own = stage == 0 ? name : cat("stage", stage, '_', name);
      renamed_[name] = Expr::symbol(own);
      facts_.declare(own, range, model.facts.traced(name));
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      const TensorType& type = type_of(i);
      const std::string& name = model.graph.values[inputs[i].index].name;
      const TensorSpec input =
          renamed({name, type.shape, type.dtype, type.requires_grad, type.requires_grad});
      if (i >= sent.size()) {
        plan_.inputs.push_back({input, static_cast<int64_t>(stage)});
      } else if (!accepts(input, sent[i])) {
        throw Error(cat("its input ", printable(name), " is ", dtype_name(type.dtype), ' ',
                        shape_text(type.shape), ", but boundary ", stage - 1, " brings ",
                        printable(sent[i].name), " as ", dtype_name(sent[i].dtype), ' ',
                        shape_text(sent[i].shape)));
      }
    }
    const Flow flow(model, {.rules_only = rules_only});
    add_conditions(flow.inference().facts);
    add_stage(flow, last);
  }

  Plan finish() {
    add_facts(facts_, plan_);
    for (auto& boundary : plan_.boundaries) {
      for (TensorSpec& tensor : boundary) {
        for (Expr& size : tensor.shape) size = facts_.simplify(size);
      }
    }
    return std::move(plan_);
  }

 private:
  void solve_sizes(const Shape& own, const Shape& sent) {
    for (size_t dim = 0; dim < std::min(own.size(), sent.size()); ++dim) {
      std::set<std::string> open;
      own[dim].collect_symbols(open);
      std::erase_if(open, [this](const std::string& name) { return renamed_.contains(name); });
      // The two stages may use one name for different sizes, so the sent size goes in last.
      const auto value =
          open.size() == 1 ? solve(own[dim], *open.begin(), Expr::symbol("?")) : std::nullopt;
      if (!value) continue;
      Substitution known = renamed_;
      known["?"] = sent[dim];
      renamed_[*open.begin()] = value->substitute(known);
    }
  }

  TensorSpec renamed(TensorSpec tensor) const {
    for (Expr& size : tensor.shape) size = size.substitute(renamed_);
    return tensor;
  }

  bool assume(const Condition& condition) {
    if (facts_.decide(condition) == Truth::kFalse) return false;
    facts_.assume(condition);
    return true;
  }

  bool accepts(const TensorSpec& input, const TensorSpec& sent) {
    const auto equal = [this](const Expr& a, const Expr& b) { return assume(eq(b, a)); };
    return input.dtype == sent.dtype && std::ranges::equal(input.shape, sent.shape, equal);
  }

  void add_conditions(const Facts& facts) {
    Plan own;
    add_facts(facts, own);
    for (const auto& [name, range, hint] : own.symbols) {
      if (range.min) own.conditions.push_back(le(*range.min, Expr::symbol(name)));
      if (range.max) own.conditions.push_back(le(Expr::symbol(name), *range.max));
    }
    for (const Condition& condition : own.conditions) {
      if (assume(condition.substitute(renamed_))) continue;
      throw Error(cat("it needs ", condition, ", which the stage before it never gives"));
    }
  }

  void add_stage(const Flow& flow, bool last) {
    const Model& model = flow.model();
    Expr parameters;
    for (size_t i = 0; i < model.roles.size(); ++i) {
      const ValueId input = model.graph.inputs[i];
      if (model.roles[i].kind != InputRole::Kind::kParameter || !flow.life(input).used) continue;
      parameters = parameters + static_cast<int64_t>(flow.elements(input));
    }
    plan_.stages.push_back({.parameters = parameters.offset()});
    if (last) return;
    auto& boundary = plan_.boundaries.emplace_back();
    for (const Argument& output : model.graph.outputs) {
      const auto* value = std::get_if<ValueId>(&output.value);
      if (value == nullptr) throw Error(cat("output ", boundary.size(), " is not a tensor"));
      if (!flow.is_sendable(*value)) throw Error(flow.why_stuck(*value));
      boundary.push_back(renamed(flow.spec(*value, UINT32_MAX)));
    }
    if (boundary.empty()) throw Error("it has no outputs");
  }

  Plan plan_;
  Facts facts_;
  /// The current stage's symbols, in terms of the plan's.
  Substitution renamed_;
};

}  // namespace

Plan join_stages(std::vector<Model> stages, bool rules_only) {
  Joiner joiner;
  for (size_t i = 0; i < stages.size(); ++i) {
    try {
      joiner.add(stages[i], i + 1 == stages.size(), rules_only);
    } catch (const Error& error) {
      throw Error(cat("stage ", i, ": ", error.what()));
    }
  }
  return joiner.finish();
}

}  // namespace preshape
