#include "pp/archive_stage.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <utility>

#include "pp/replay/program.h"
#include "shape_infer/cut/flow.h"
#include "shape_infer/cut/partition.h"
#include "shape_infer/modules/modes.h"
#include "shape_infer/pt2/reader.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

/// A stage's weights with the values of the graph that they fill.
using Weights = std::vector<std::pair<ValueId, at::Tensor>>;

at::Tensor read_tensor(const Archive& archive, const StoredTensor& stored, c10::Device device) {
  const at::ScalarType dtype = scalar_type(stored.dtype);
  if (std::ranges::count(stored.shape, 0) > 0)
    return at::empty(stored.shape, at::dtype(dtype).device(device));
  const Archive::Member* member = archive.find(stored.member);
  if (member == nullptr || member->size == 0 || stored.pickled) {
    throw Error("it is not stored as plain data; export the model with real, ordinary tensors");
  }
  const at::Tensor bytes = at::empty({static_cast<int64_t>(member->size)}, at::kByte);
  archive.read(stored.member, {static_cast<char*>(bytes.data_ptr()), member->size});
  const at::Tensor tensor =
      bytes.view(dtype).as_strided(stored.shape, stored.strides, stored.offset);
  // A slice of a larger storage must not keep the rest alive.
  return tensor.to(device, dtype, false, tensor.nbytes() < member->size).variable_data();
}

bool same_view(const StoredTensor& left, const StoredTensor& right) {
  return !left.member.empty() && left.member == right.member && left.offset == right.offset &&
         left.dtype == right.dtype && left.shape == right.shape && left.strides == right.strides;
}

Weights read_weights(const Archive& archive, const Model& model, const Segment& part,
                     c10::Device device, Stage& stage) {
  const StoredTensors stored = stored_tensors(archive);
  std::vector<const StoredTensor*> sources;
  Weights weights;
  for (const StageWeight& weight : part.weights) {
    const InputRole& role = model.roles[weight.input];
    const ValueId id = model.graph.inputs[weight.input];
    try {
      const auto source = stored.find(role.name);
      if (source == stored.end()) throw Error("the archive does not list it");
      const auto tied = std::ranges::find_if(
          sources, [&](const StoredTensor* other) { return same_view(*other, source->second); });
      const bool repeated = tied != sources.end();
      const at::Tensor tensor = repeated ? weights[tied - sources.begin()].second
                                         : read_tensor(archive, source->second, device);
      sources.push_back(&source->second);
      weights.emplace_back(id, tensor);
      if (repeated) continue;
      if (role.kind == InputRole::Kind::kParameter) {
        const auto& type = std::get<TensorType>(model.graph.values[id.index].recorded);
        stage.parameters[weight.name] = tensor.requires_grad_(type.requires_grad);
      } else {
        stage.buffers.push_back(tensor);
      }
    } catch (const std::exception& error) {
      throw Error(cat("cannot load ", printable(role.name), " from ",
                      printable(archive.path().string()), ": ", message_of(error)));
    }
  }
  return weights;
}

void set_arguments(const Segment& part, const Tensors& arguments, Program::Values& values) {
  if (arguments.size() != part.received.size()) {
    throw Error(
        cat("the stage takes ", part.received.size(), " tensors, but got ", arguments.size()));
  }
  Bindings sizes;
  for (size_t i = 0; i < arguments.size(); ++i) {
    values[part.received[i].index] = arguments[i];
    for (int64_t d = 0; d < arguments[i].dim(); ++d)
      sizes[size_symbol(i, d)] = arguments[i].size(d);
  }
  for (const ValueId id : part.written) values[id.index] = values[id.index].toTensor().clone();
  for (const StageSize& size : part.sizes) values[size.value.index] = size.size.evaluate(sizes);
}

}  // namespace

void Stage::train(bool on) const {
  if (!set_mode) throw Error("only a stage from archive_stage has modes; switch the module itself");
  set_mode(on ? Mode::kTraining : Mode::kEvaluation);
}

Stage archive_stage(const std::filesystem::path& path, const Plan& plan, int index,
                    c10::Device device) {
  const Archive archive(path);
  const Model model = read_model(archive);
  const std::vector<Segment> parts = partition(Flow(model, {}), plan);
  if (index < 0 || index >= std::ssize(parts)) {
    throw Error(cat("the plan has ", parts.size(), " stages, so there is none for rank ", index));
  }
  const Segment& part = parts[index];
  std::vector<Argument> results;
  results.reserve(part.sent.size());
  for (const ValueId id : part.sent) results.push_back({id});
  if (index + 1 == std::ssize(parts)) results = model.graph.outputs;

  const Modes modes(model);
  const auto program_of = [&](const Graph& graph) {
    return Program(graph, part.nodes, results, {traced_device(graph), device});
  };
  const auto mode = std::make_shared<Mode>(Mode::kAsExported);
  // By Mode. Each is said once.
  const auto losses = std::make_shared<std::array<std::string, 3>>(
      std::array{std::string(), modes.loss(part.nodes, true), modes.loss(part.nodes, false)});

  Stage stage{.plan = plan, .repeatable = true};
  stage.set_mode = [mode, losses](Mode wanted) {
    const std::string loss = std::exchange(losses->at(static_cast<size_t>(wanted)), "");
    if (!loss.empty()) log::warn(loss);
    return std::exchange(*mode, wanted);
  };
  stage.forward =
      [programs = std::array{program_of(model.graph), program_of(modes.in_mode(model.graph, true)),
                             program_of(modes.in_mode(model.graph, false))},
       mode, weights = read_weights(archive, model, part, device, stage), part, first = index == 0,
       count = model.graph.values.size()](const Tensors& received, const Tensors& inputs) {
        Program::Values values(count);
        for (const auto& [id, tensor] : weights) values[id.index] = tensor;
        set_arguments(part, first ? inputs : received, values);
        Tensors outputs;
        const Program& program = programs.at(static_cast<size_t>(*mode));
        for (const c10::IValue& result : program.run(std::move(values))) {
          if (result.isTensor()) outputs.push_back(result.toTensor());
        }
        return outputs;
      };
  return stage;
}

}  // namespace preshape::pp
