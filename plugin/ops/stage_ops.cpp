// One stage of an exported model, for preshape.stage_module.
#include <algorithm>

#include "plugin/ops/operator.h"
#include "shape_infer/cut/needs.h"
#include "shape_infer/modules/python.h"
#include "shape_infer/plan/json.h"
#include "shape_infer/pt2/reader.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape::ops {
namespace {

Json tied_in(const Plan& plan, const Segment& stage, int64_t index) {
  Json tied = Json::array();
  for (const TiedParameter& parameter : plan.tied) {
    if (std::ranges::count(parameter.stages, index) == 0) continue;
    const auto found =
        std::ranges::find_first_of(stage.weights, parameter.names, {}, &StageWeight::name);
    if (found == stage.weights.end()) {
      throw Error(cat("the plan ties ", printable(parameter.names[0]), " to stage ", index,
                      ", which does not use it"));
    }
    tied.emplace_back(Json::array({found->name, parameter.stages}));
  }
  return tied;
}

Json weight_json(const Flow& flow, const StageWeight& weight, const StoredTensors& stored) {
  const Model& model = flow.model();
  const InputRole& role = model.roles[weight.input];
  const ValueId value = model.graph.inputs[weight.input];
  const auto& type = std::get<TensorType>(model.graph.values[value.index].recorded);
  std::vector<int64_t> shape;
  for (const Expr& size : type.shape) shape.push_back(model.facts.hint(size).value());
  Json json = {{"name", weight.name},
               {"traced_name", role.name},
               {"aliases", tied_names(flow, value)},
               {"parameter", role.kind == InputRole::Kind::kParameter},
               {"persistent", role.persistent},
               {"requires_grad", type.requires_grad},
               {"dtype", dtype_name(type.dtype)},
               {"shape", shape},
               {"meta", type.device == "meta"}};
  if (const auto found = stored.find(role.name); found != stored.end()) {
    const StoredTensor& tensor = found->second;
    json["stored"] = {{"member", tensor.member},           {"pickled", tensor.pickled},
                      {"dtype", dtype_name(tensor.dtype)}, {"shape", tensor.shape},
                      {"strides", tensor.strides},         {"offset", tensor.offset}};
  }
  return json;
}

std::string describe_stage(const Model& model, const StoredTensors& stored, const std::string& text,
                           int64_t index) {
  const Plan plan = parse_plan(text);
  if (index < 0 || index >= std::ssize(plan.stages)) {
    throw Error(cat("there is no stage ", index, ": the plan has ", plan.stages.size()));
  }
  const Flow flow(model, {});
  const Segment stage = partition(flow, plan)[index];
  const Modes modes(model);
  const PythonStage code = python_stage(flow, stage, modes);
  Json modules = Json::array();
  for (const auto& [path, module] : code.modules) {
    modules.push_back({{"path", path},
                       {"name", module.name},
                       {"constructor", module.constructor},
                       {"source", module.source},
                       {"training", module.training}});
  }
  Json weights = Json::array();
  for (const StageWeight& weight : stage.weights)
    weights.push_back(weight_json(flow, weight, stored));
  return one_line(
      {{"modules", std::move(modules)},
       {"operators", code.operators},
       {"weights", std::move(weights)},
       {"tied", tied_in(plan, stage, index)},
       {"inputs", stage.received.size()},
       {"argument_names", model.interface.argument_names},
       {"constants", python_literal({model.interface.constants})},
       {"nesting",
        stage.sent.empty() && model.graph.outputs.size() != 1 ? model.interface.nesting : ""},
       {"losses", Json::array({modes.loss(stage.nodes, false), modes.loss(stage.nodes, true)})}});
}

std::string program_stage(const std::string& program, const std::string& plan, int64_t index) {
  return describe_stage(parse_program(program, {}), {}, plan, index);
}

std::string archive_stage(const std::string& path, const std::string& plan, int64_t index) {
  const Archive archive(expand_home(path));
  return describe_stage(read_model(archive), stored_tensors(archive), plan, index);
}

/// Returns the member's size, and fills `bytes` if it has that size.
int64_t archive_member(const std::string& path, const std::string& name, const ByteTensor& bytes) {
  const Archive archive(expand_home(path));
  const Archive::Member* member = archive.find(name);
  if (member == nullptr) throw Error(cat(printable(path), " has changed while it was read"));
  if (member->size == bytes.memory().size()) archive.read(name, bytes.memory());
  return static_cast<int64_t>(member->size);
}

}  // namespace

PRESHAPE_OP(program_stage, "(str program, str plan, int index) -> str")
PRESHAPE_OP(archive_stage, "(str path, str plan, int index) -> str")
PRESHAPE_OP(archive_member, "(str path, str name, Tensor(a!) bytes) -> int")

}  // namespace preshape::ops
