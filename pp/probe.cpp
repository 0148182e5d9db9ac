#include "pp/probe.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "pp/protocol/report/record.h"
#include "shape_infer/support/json.h"

namespace preshape::pp {
namespace {

constexpr size_t kCopiedParameterBytes = size_t{1} << 28U;

void send_text(Group& group, std::string text) {
  auto size = static_cast<int64_t>(text.size());
  for (const at::Tensor& part :
       {at::from_blob(&size, {1}, at::kLong), at::from_blob(text.data(), {size}, at::kByte)}) {
    group.send(bytes_of(part.to(group.transport().device())), group.rank() + 1)();
  }
}

std::string receive_text(Group& group) {
  const auto receive = [&group](int64_t size) {
    const at::Tensor bytes =
        at::zeros({size}, at::dtype(at::kByte).device(group.transport().device()));
    group.receive(bytes, group.rank() - 1)();
    return bytes.cpu();
  };
  const at::Tensor text = receive(receive(sizeof(int64_t)).view(at::kLong).item<int64_t>());
  return {static_cast<const char*>(text.const_data_ptr()), static_cast<size_t>(text.numel())};
}

/// Runs `work`, then puts back what a forward may change, even after an exception.
template <typename Work>
void keeping_state(const Stage& stage, const Tensors& inputs, c10::Device device,
                   const Work& work) {
  std::vector<std::pair<at::Tensor, at::Tensor>> saved;
  for (const Tensors* list : {&stage.buffers, &inputs}) {
    for (const at::Tensor& tensor : *list) {
      saved.emplace_back(tensor.variable_data(), tensor.variable_data().clone());
    }
  }
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const at::Tensor random_state = generator.get_state();
  std::exception_ptr failure;
  try {
    work();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  generator.set_state(random_state);
  for (const auto& [tensor, value] : saved) {
    // Unchanged ones may be expanded, which no copy can write to.
    if (!tensor.equal(value)) tensor.copy_(value);
  }
  if (failure) std::rethrow_exception(failure);
}

at::Tensor invent(const BoundTensor& type, int64_t value, c10::Device device) {
  at::Tensor tensor = at::zeros(type.shape);
  if (is_differentiable(type.dtype)) {
    tensor.uniform_(-0.9, 0.9, at::make_generator<at::CPUGeneratorImpl>(0));
  }
  tensor = tensor.to(device, scalar_type(type.dtype));
  if (!is_differentiable(type.dtype)) tensor.fill_(holds_integers(type) ? value : 1);
  return tensor.requires_grad_(type.gradient);
}

void differentiate(const Tensors& outputs, const Tensors& leaves) {
  Tensors roots;
  Tensors seeds;
  for (const at::Tensor& output : outputs) {
    if (!output.requires_grad()) continue;
    roots.push_back(output);
    seeds.push_back(output.detach().new_zeros(output.sizes()));
  }
  // A view of a parameter requires a gradient even where none is recorded.
  if (roots.empty() || leaves.empty() || !c10::GradMode::is_enabled()) return;
  torch::autograd::grad(roots, leaves, seeds, std::nullopt, false, true);
}

Signature probe(const Stage& stage, const Signature& received, const Tensors& inputs,
                c10::Device device) {
  Tensors zeros;
  for (const BoundTensor& tensor : received) {
    const auto options = at::dtype(scalar_type(tensor.dtype)).device(device);
    zeros.push_back(at::zeros(tensor.shape, options).requires_grad_(tensor.gradient).clone());
  }
  Signature sent;
  keeping_state(stage, inputs, device, [&] { sent = signature_of(stage.forward(zeros, inputs)); });
  // A view of a parameter requires a gradient even where none is recorded.
  if (!c10::GradMode::is_enabled()) {
    for (BoundTensor& tensor : sent) tensor.requires_grad = tensor.gradient = false;
  }
  return sent;
}

}  // namespace

Boundaries warmup_round(Group& group, const Stage& stage, const Tensors& inputs) {
  Boundaries found;
  if (group.rank() > 0) found.received = parse_json(receive_text(group)).get<Signature>();
  if (group.rank() + 1 < group.size()) {
    const double began = seconds_now();
    found.sent = probe(stage, found.received, inputs, group.transport().device());
    found.seconds = seconds_now() - began;
    send_text(group, one_line(found.sent));
  }
  return found;
}

Tensors prime_stage(const Stage& stage, const action::Prime& action, const Tensors& inputs,
                    bool backward, c10::Device device) {
  Tensors leaves;
  Tensors received;
  for (const BoundTensor& type : action.received->tensors) {
    const at::Tensor tensor = invent(type, action.integers.at(received.size()), device);
    if (type.gradient) leaves.push_back(tensor);
    received.push_back(tensor.clone());
  }
  Tensors kept = inputs;
  size_t bytes = 0;
  for (const auto& [name, parameter] : stage.parameters) {
    bytes += parameter.nbytes();
    if (bytes <= kCopiedParameterBytes) kept.push_back(parameter);
    // Its hooks would see a gradient that belongs to no step.
    if (parameter.requires_grad() && torch::autograd::impl::hooks(parameter).empty())
      leaves.push_back(parameter);
  }
  Tensors outputs;
  keeping_state(stage, kept, device, [&] {
    outputs = stage.forward(received, inputs);
    if (backward) differentiate(outputs, leaves);
  });
  return outputs;
}

}  // namespace preshape::pp
