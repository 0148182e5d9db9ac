#include "pp/script_stage.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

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
