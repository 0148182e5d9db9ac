#include "pp/probe.h"

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

namespace preshape::pp {
namespace {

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

Signature probe(const Stage& stage, const Signature& received, const Tensors& inputs,
                c10::Device device) {
  // Each tensor that the forward may change, with its value now.
  std::vector<std::pair<at::Tensor, at::Tensor>> saved;
  for (const Tensors* list : {&stage.buffers, &inputs}) {
    for (const at::Tensor& tensor : *list) {
      saved.emplace_back(tensor.variable_data(), tensor.variable_data().clone());
    }
  }
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const at::Tensor random_state = generator.get_state();
  Tensors zeros;
  for (const BoundTensor& tensor : received) {
    const auto options = at::dtype(scalar_type(tensor.dtype)).device(device);
    zeros.push_back(at::zeros(tensor.shape, options).requires_grad_(tensor.gradient).clone());
  }
  Signature sent = signature_of(stage.forward(zeros, inputs));
  generator.set_state(random_state);
  for (const auto& [tensor, value] : saved) {
    // Unchanged ones may be expanded, which no copy can write to.
    if (!tensor.equal(value)) tensor.copy_(value);
  }
  // A view of a parameter requires a gradient even where none is recorded.
  if (!c10::GradMode::is_enabled()) {
    for (BoundTensor& tensor : sent) tensor.requires_grad = tensor.gradient = false;
  }
  return sent;
}

}  // namespace

Boundaries warmup_round(Group& group, const Stage& stage, const Tensors& inputs) {
  Boundaries found;
  if (group.rank() > 0) found.received = signature_from_json(Json::parse(receive_text(group)));
  if (group.rank() + 1 < group.size()) {
    found.sent = probe(stage, found.received, inputs, group.transport().device());
    send_text(group, to_json(found.sent).dump());
  }
  return found;
}

}  // namespace preshape::pp
