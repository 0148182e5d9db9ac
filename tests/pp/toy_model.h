#pragma once

#include <ATen/ATen.h>

#include "pp/pipeline.h"

/// A language model in any number of stages, whose first and last share a weight. Its boundaries
/// have what is easy to get wrong: a transposed tensor, a relayed mask, a scalar, an empty tensor,
/// and a bare view of a parameter.
namespace preshape::pp::toy {

constexpr int64_t kWords = 11;
constexpr int64_t kWidth = 6;

inline Plan plan(int stages) {
  const Expr batch = Expr::symbol("batch");
  const Expr length = Expr::symbol("length");
  Plan plan;
  plan.symbols = {{"batch", {1, std::nullopt}}, {"length", {1, 64}}};
  plan.inputs = {{{"words", {batch, length}, DType::kInt64}}};
  plan.boundaries.assign(stages - 1,
                         {{"hidden", {length, batch, kWidth}, DType::kFloat64, true, true},
                          {"mask", {batch, length, 1}, DType::kBool},
                          {"scale", {}, DType::kFloat64, true, true},
                          {"nothing", {0, batch}, DType::kFloat32}});
  plan.stages.resize(stages);
  plan.tied = {{{"table"}, {0, stages - 1}}};
  return plan;
}

inline Stage stage(int index, int stages, c10::Device device) {
  const auto weight = [device](int64_t rows, int64_t columns, int seed) {
    const at::Tensor values = (at::arange(rows * columns, at::kDouble) * (seed + 1.7)).sin();
    return values.view({rows, columns}).to(device).detach().requires_grad_();
  };
  const at::Tensor table = weight(kWords, kWidth, -1);
  const at::Tensor mix = weight(kWidth, kWidth, index);
  const at::Tensor scale = weight(1, 1, index);
  Stage stage{.parameters = {{"mix", mix}}, .plan = plan(stages)};
  if (index == 0 || index + 1 == stages) stage.parameters["table"] = table;
  if (index + 1 < stages) stage.parameters["scale"] = scale;
  stage.forward = [=](const Tensors& received, const Tensors& inputs) -> Tensors {
    const at::Tensor mask = index == 0 ? (inputs[0] > 1).unsqueeze(2) : received[1];
    at::Tensor hidden = index == 0 ? at::embedding(table, inputs[0])
                                   : received[0].mul_(2).transpose(0, 1) + received[2];
    hidden = hidden.matmul(mix).tanh() * mask;
    if (index + 1 == stages) return {hidden.matmul(table.t())};
    return {hidden.transpose(0, 1), mask, scale.view(at::IntArrayRef()),
            at::zeros({0, mask.size(0)}, device)};
  };
  return stage;
}

inline at::Tensor loss(const Tensors& outputs, const at::Tensor& target) {
  return at::cross_entropy_loss(outputs[0].flatten(0, 1), target.flatten());
}

inline std::vector<Microbatch> batch(const std::vector<int64_t>& lengths, c10::Device device) {
  std::vector<Microbatch> batch;
  for (const int64_t length : lengths) {
    const at::Tensor words = (at::arange(2 * length) * 5 + std::ssize(batch)).remainder(kWords);
    const at::Tensor rows = words.view({2, length}).to(device);
    batch.push_back({{rows}, rows.flip(1)});
  }
  return batch;
}

/// The whole model in one process.
struct Reference {
  Reference(int count, c10::Device device) {
    for (int i = 0; i < count; ++i) stages.push_back(stage(i, count, device));
  }

  Tensors forward(const Microbatch& microbatch) const {
    Tensors values;
    for (const Stage& each : stages) {
      for (at::Tensor& value : values) value = value.clone();
      values = each.forward(values, microbatch.inputs);
    }
    return values;
  }

  at::Tensor gradient(int index, const std::string& name) const {
    const auto of = [&](const Stage& each) { return each.parameters.at(name).grad(); };
    return name == "table" ? of(stages.front()) + of(stages.back()) : of(stages[index]);
  }

  std::vector<Stage> stages;
};

}  // namespace preshape::pp::toy
