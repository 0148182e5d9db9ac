#include "shape_infer/cut/partition.h"

#include <unordered_map>

#include "shape_infer/cut/needs.h"
#include "shape_infer/cut/points.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

void describe(const Graph& graph, std::string& text) {
  for (const Node& node : graph.nodes) {
    // Saving and loading a program adds and drops checks, which have no results.
    if (node.outputs.empty()) continue;
    text.append(node.target).append(1, '(');
    for_each_value(
        node, [&](ValueId value) { text.append(graph.values[value.index].name).append(1, ','); });
    if (const Graph* region = region_of(node)) describe(*region, text);
    text += ')';
  }
}

/// The plan, and not this release's choices, says what is sent: an old plan keeps its meaning.
std::vector<std::vector<ValueId>> sent_values(const Flow& flow, const Plan& plan,
                                              const std::vector<CutPoint>& cuts) {
  const Graph& graph = flow.model().graph;
  std::unordered_map<std::string_view, ValueId> ids;
  for (uint32_t index = 0; index < graph.values.size(); ++index) {
    ids.emplace(graph.values[index].name, ValueId{index});
  }
  std::vector<std::vector<ValueId>> boundaries(plan.boundaries.size());
  for (size_t i = 0; i < boundaries.size(); ++i) {
    for (const TensorSpec& tensor : plan.boundaries[i]) {
      const auto found = ids.find(tensor.name);
      if (found == ids.end() || flow.life(found->second).born > cuts[i].position ||
          !std::holds_alternative<TensorType>(flow.inference().types[found->second.index])) {
        throw Error(cat("boundary ", i, " of the plan lists \"", printable(tensor.name),
                        "\", but the model has no such tensor there"));
      }
      boundaries[i].push_back(found->second);
    }
  }
  return boundaries;
}

}  // namespace

std::string size_symbol(size_t tensor, size_t dim) { return cat("in", tensor, '_', dim); }

std::string model_digest(const Model& model) {
  std::string text;
  for (const ValueId input : model.graph.inputs) {
    const Value& value = model.graph.values[input.index];
    const auto& type = std::get<TensorType>(value.recorded);
    text += cat(value.name, shape_text(type.shape), dtype_name(type.dtype), ';');
  }
  describe(model.graph, text);
  return digest(text);
}

std::vector<Segment> partition(const Flow& flow, const Plan& plan) {
  const Model& model = flow.model();
  if (plan.model.empty()) {
    throw Error("the plan is for stages that were split by hand, so it cannot cut a model");
  }
  if (plan.model != model_digest(model)) {
    throw Error("the plan was made from another model, or another export of it; plan again");
  }
  std::vector<std::string> modules;
  for (size_t i = 1; i < plan.stages.size(); ++i) modules.push_back(plan.stages[i].first_module);
  if (modules.size() != plan.boundaries.size()) throw Error("the plan does not list its stages");
  const std::vector<CutPoint> cuts = named_cuts(flow, modules);
  const auto boundaries = sent_values(flow, plan, cuts);
  std::vector<Segment> stages(cuts.size() + 1);
  for (size_t i = 0; i < stages.size(); ++i) {
    Segment& stage = stages[i];
    const bool last = i == cuts.size();
    stage.received = i == 0 ? user_inputs(model) : boundaries[i - 1];
    if (!last) stage.sent = boundaries[i];
    try {
      find_needs(flow, i == 0 ? 0 : cuts[i - 1].position, last ? flow.end() : cuts[i].position,
                 stage);
      if (const auto missing = rebuild_sizes(flow, stage); !missing.empty()) {
        throw Error(cat("no tensor that it receives has the size ", join(missing)));
      }
    } catch (const Error& error) {
      throw Error(cat("stage ", i, " of the plan cannot run: ", error.what()));
    }
  }
  return stages;
}

}  // namespace preshape
