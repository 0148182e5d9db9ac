#include "pp/script_stage.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/headeronly/version.h>

#include <sstream>

#include "pp/stage_findings.h"
#include "pp/stage_tracer.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"
#include "shape_infer/support/version.h"
#include "shape_infer/torchscript/reader.h"

namespace preshape::pp {
namespace {

void collect(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) collect(item, tensors);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) collect(item, tensors);
  } else {
    throw Error(cat("a TorchScript stage must return tensors, but returned ", value.tagKind()));
  }
}

/// The parts of the key that stay as they are while the module lives.
CacheKey lasting_key(const torch::jit::Module& module) {
  std::ostringstream code;
  std::ostringstream attributes;
  for (const auto& [name, each] : module.named_modules()) {
    for (const auto& method : each.get_methods()) code << name << method.graph()->toString(false);
  }
  for (const auto& [name, value] : module.named_attributes()) {
    if (value.isTensor() && value.toTensor().defined()) {
      attributes << name << describe(signature_of({value.toTensor()})[0]) << '\n';
    } else if (!value.isObject()) {
      attributes << name << value << '\n';
    }
  }
  return {module.type()->name()->name(),
          {{"code", digest(code.str())},
           {"attributes", digest(attributes.str())},
           {"versions", cat(engine_digest(), ' ', TORCH_VERSION)}}};
}

bool changes_state(const torch::jit::Block& block, const torch::jit::AliasDb& aliases) {
  return std::any_of(block.nodes().begin(), block.nodes().end(), [&](const torch::jit::Node* node) {
    const bool writes = node->kind() == c10::prim::GetAttr && aliases.hasWriters(node);
    const bool raises =
        node->kind() == c10::prim::RaiseException || node->kind() == c10::aten::warn;
    const auto inside = [&](const torch::jit::Block* inner) {
      return changes_state(*inner, aliases);
    };
    return writes || (node->hasSideEffects() && !raises) ||
           std::ranges::any_of(node->blocks(), inside);
  });
}

bool is_repeatable(const torch::jit::Method& method) {
  const std::shared_ptr<torch::jit::Graph> graph = method.graph()->copy();
  torch::jit::Inline(*graph);
  try {
    return !changes_state(*graph->block(), torch::jit::AliasDb(graph));
  } catch (const c10::Error&) {
    return false;  // It has an operator that the analysis does not know.
  }
}

void add_inference(const torch::jit::Module& module, size_t arguments, Stage& stage) {
  const c10::DeviceType device =
      stage.parameters.empty() ? c10::kCPU : stage.parameters.begin()->second.device().type();
  stage.tracer = std::make_shared<StageTracer>();
  stage.tracer->key = [module, device, parameters = stage.parameters,
                       lasting = std::optional<CacheKey>()]() mutable {
    if (!lasting) lasting = lasting_key(module);
    std::string trainable;
    for (const auto& item : parameters) trainable += item.second.requires_grad() ? '1' : '0';
    CacheKey key = *lasting;
    key.parts.push_back({"trainability", digest(trainable)});
    key.parts.push_back({"autocast", at::autocast::is_autocast_enabled(device) ? "on" : "off"});
    return key;
  };
  stage.tracer->trace = [module, device, arguments](const action::Trace& request) {
    if (at::autocast::is_autocast_enabled(device)) throw Error("it is TorchScript under autocast");
    const auto read = [&](std::vector<TensorType> inputs) {
      inputs.resize(std::min(inputs.size(), arguments));
      return read_torchscript(module, inputs);
    };
    return infer_findings(request, c10::DeviceTypeName(device, true), read);
  };
}

}  // namespace

Stage script_stage(const torch::jit::Module& module) {
  const torch::jit::Method method = module.get_method("forward");
  const size_t arguments = method.num_inputs() - 1;
  Stage stage;
  stage.forward = [module, method, arguments](const Tensors& received, const Tensors& inputs) {
    std::vector<c10::IValue> stack(received.begin(), received.end());
    for (const at::Tensor& input : inputs) {
      if (stack.size() < arguments) stack.emplace_back(input);
    }
    Tensors outputs;
    collect(method(std::move(stack)), outputs);
    return outputs;
  };
  for (const auto& parameter : module.named_parameters()) {
    const auto same = [&](const auto& other) { return other.second.is_same(parameter.value); };
    if (std::ranges::none_of(stage.parameters, same))
      stage.parameters[parameter.name] = parameter.value;
  }
  for (const at::Tensor& buffer : module.buffers()) stage.buffers.push_back(buffer);
  add_inference(module, arguments, stage);
  // TorchScript profiles its first calls, and optimises the graph in the next.
  stage.slow_calls = static_cast<int>(torch::jit::getNumProfiledRuns()) + 1;
  stage.repeatable = is_repeatable(method);
  return stage;
}

Stage script_stage(const std::filesystem::path& file, c10::Device device) {
  try {
    return script_stage(torch::jit::load(file.string(), device));
  } catch (const std::exception& error) {
    throw Error(cat("cannot load ", printable(file.string()), ": ", message_of(error)));
  }
}

}  // namespace preshape::pp
