#include "shape_infer/cut/planner.h"

#include <algorithm>

#include "shape_infer/cut/needs.h"
#include "shape_infer/cut/points.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

/// Adds the smallest of the model's inputs that has one of the `missing` symbols in its shape.
void receive_input_with(const Flow& flow, const std::set<std::string>& missing, Segment& stage) {
  std::vector<ValueId> inputs = user_inputs(flow.model());
  std::ranges::stable_sort(inputs, {}, [&flow](ValueId input) { return flow.elements(input); });
  for (const ValueId input : inputs) {
    if (std::ranges::count(stage.received, input.index, &ValueId::index) > 0) continue;
    std::set<std::string> names;
    for (const Expr& size : flow.spec(input, 0).shape) size.collect_symbols(names);
    if (std::ranges::find_first_of(names, missing) == names.end()) continue;
    stage.received.push_back(input);
    return;
  }
  throw Error(cat("a later stage needs the size ", join(missing), ", which no input gives"));
}

/// From the last stage back, because what a stage receives, the one before it must send.
std::vector<Segment> build_stages(const Flow& flow, const std::vector<CutPoint>& cuts) {
  std::vector<Segment> stages(cuts.size() + 1);
  for (size_t i = stages.size(); i-- > 0;) {
    Segment& stage = stages[i];
    const uint32_t begin = i == 0 ? 0 : cuts[i - 1].position;
    stage.received = i == 0 ? user_inputs(flow.model()) : flow.crossing(begin);
    if (i < cuts.size()) stage.sent = stages[i + 1].received;
    for (const ValueId value : stage.sent) {
      if (flow.life(value).born == 0 &&
          std::ranges::count(stage.received, value.index, &ValueId::index) == 0) {
        stage.received.push_back(value);
      }
    }
    find_needs(flow, begin, i < cuts.size() ? cuts[i].position : flow.end(), stage);
    for (auto missing = rebuild_sizes(flow, stage); !missing.empty();) {
      receive_input_with(flow, missing, stage);
      missing = rebuild_sizes(flow, stage);
    }
  }
  return stages;
}

void add_parameters(const Flow& flow, const std::vector<Segment>& stages, Plan& plan) {
  const Model& model = flow.model();
  std::map<size_t, TiedParameter> uses;
  for (size_t i = 0; i < stages.size(); ++i) {
    Expr total;
    for (const StageWeight& weight : stages[i].weights) {
      if (model.roles[weight.input].kind != InputRole::Kind::kParameter) continue;
      total = total + static_cast<int64_t>(flow.elements(model.graph.inputs[weight.input]));
      TiedParameter& tied = uses[weight.input];
      tied.stages.push_back(static_cast<int64_t>(i));
      if (std::ranges::count(tied.names, weight.name) == 0) tied.names.push_back(weight.name);
    }
    plan.stages[i].parameters = total.offset();
  }
  for (auto& [input, tied] : uses) {
    if (tied.stages.size() > 1) plan.tied.push_back(std::move(tied));
  }
}

}  // namespace

void add_facts(const Facts& facts, Plan& plan) {
  Facts kept;
  for (const auto& [name, range] : facts.ranges()) {
    const auto hint = facts.traced(name);
    if (!hint) continue;
    plan.symbols.push_back({name, range, hint});
    kept.declare(name, range, hint);
  }
  for (const Condition& condition : facts.assumed()) {
    if (kept.hint(condition).has_value() && kept.decide(condition) != Truth::kTrue) {
      plan.conditions.push_back(condition);
    }
  }
}

Plan make_plan(const Model& model, const PlanRequest& request) {
  if (request.split.empty() == !request.stages) {
    throw Error(request.stages ? "give the modules to split at or a number of stages, not both"
                               : "give the modules to split at (--split), or a number of stages "
                                 "(--stages)");
  }
  if (request.stages && *request.stages < 1) {
    throw Error(cat("the number of stages must be at least 1, not ", *request.stages));
  }
  const Flow flow(model, {.rules_only = request.rules_only});
  const std::vector<CutPoint> cuts =
      request.stages ? balanced_cuts(flow, *request.stages) : named_cuts(flow, request.split);
  const std::vector<Segment> stages = build_stages(flow, cuts);

  Plan plan{.model = model_digest(model)};
  add_facts(flow.inference().facts, plan);
  for (const ValueId input : stages[0].received) {
    // As traced, so that every symbol can be solved from the inputs.
    TensorSpec& spec = plan.inputs.emplace_back(PlanInput{flow.spec(input, 0)}).tensor;
    spec.shape = std::get<TensorType>(model.graph.values[input.index].recorded).shape;
  }
  plan.stages.resize(1);
  for (size_t i = 0; i < cuts.size(); ++i) {
    plan.stages.push_back({cuts[i].module});
    auto& boundary = plan.boundaries.emplace_back();
    for (const ValueId value : stages[i].sent) {
      boundary.push_back(flow.spec(value, cuts[i].position));
    }
  }
  add_parameters(flow, stages, plan);
  return plan;
}

}  // namespace preshape
