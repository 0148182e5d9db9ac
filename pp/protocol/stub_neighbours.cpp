#include "pp/protocol/stub_neighbours.h"

#include <algorithm>

#include "pp/protocol/json.h"

namespace preshape {

void StubNeighbours::hear(const Json& json) {
  upstream_.reset();
  upstream_.announce(json.at("step").get<std::string>(), json.at("forecast").get<Forecast>());
}

void StubNeighbours::receive(const Json& outputs) {
  for (size_t m = 0; m < outputs.size(); ++m) {
    upstream_.send(Direction::kForward, static_cast<int64_t>(m), outputs[m].get<Payload>());
  }
}

Prediction StubNeighbours::foreseen(int64_t microbatch) const {
  const Prediction& sent = machine_->downstream(stage_)->forecast()->microbatches.at(microbatch);
  if (sent.state == BoundaryState::kPromised) return sent;
  const Forecaster& stage = machine_->forecaster(stage_);
  return stage.entry()->predict(stage.inputs(microbatch),
                                received_in(upstream_.forecast(), microbatch).exact());
}

Json StubNeighbours::forecast(bool over) const {
  const Forecast* sent = machine_->downstream(stage_)->forecast();
  if (!over && !(sent && std::ranges::all_of(sent->microbatches, &Prediction::exact))) return {};
  Forecast forecast = *sent;
  for (int64_t m = 0; over && m < std::ssize(sent->microbatches); ++m) {
    forecast.microbatches[m] = foreseen(m);
  }
  return {{"step", machine_->step_name()}, {"forecast", forecast}};
}

std::vector<TensorSpec> StubNeighbours::output_formulas() const {
  if (setup_->plan) return setup_->plan->boundaries.at(stage_);
  const Forecaster& stage = machine_->forecaster(stage_);
  const Case* found = stage.entry()->formula(stage.inputs(0));
  if (found == nullptr) return {};
  Substitution readable;
  for (size_t i = 0; i < found->plan.inputs.size(); ++i) {
    const TensorSpec& input = found->plan.inputs[i].tensor;
    for (size_t d = 0; d < input.shape.size(); ++d) {
      const std::string name =
          cat(is_symbol_name(input.name) ? input.name : cat("in", i), "_dim", d);
      if (const auto symbol = input.shape[d].as_symbol())
        readable.emplace(*symbol, Expr::symbol(name));
    }
  }
  std::vector<TensorSpec> outputs = found->plan.boundaries.at(0);
  for (TensorSpec& output : outputs) {
    for (Expr& size : output.shape) size = size.substitute(readable);
  }
  return outputs;
}

Json StubNeighbours::outputs() const {
  Json all = Json::array();
  const Boundary& boundary = *machine_->downstream(stage_);
  for (int64_t m = 0; boundary.activations(m) != nullptr; ++m) {
    all.push_back(*boundary.activations(m));
  }
  return all;
}

Json StubNeighbours::findings() {
  const Boundary* boundary = machine_->downstream(stage_);
  if (!not_primed_) {
    not_primed_ = machine_->priming().why_not();
    if (boundary != nullptr) first_ = boundary->activations(0)->tensors;
  }
  Json found = {
      {"boundary", nullptr}, {"primed", not_primed_->empty()}, {"not_primed", *not_primed_}};
  if (boundary == nullptr) return found;
  Forecaster& stage = machine_->forecaster(stage_);
  for (int64_t m = 0; boundary->activations(m) != nullptr; ++m) {
    weakest_ = std::max(weakest_, foreseen(m).state);
  }
  if (obstacle_.empty() && !setup_->plan)
    obstacle_ = stage.traces().obstacle(*stage.entry(), stage.inputs(0));
  // A formula may have been fitted only once there were several lengths.
  const std::vector<TensorSpec> latest = output_formulas();
  const auto varies = [](const TensorSpec& tensor) {
    return !std::ranges::all_of(tensor.shape,
                                [](const Expr& size) { return size.constant().has_value(); });
  };
  if (std::ranges::any_of(latest, varies)) formulas_ = latest;
  Json tensors = Json::array();
  for (size_t i = 0; i < first_.size(); ++i) {
    const bool known = formulas_.size() == first_.size() && weakest_ < BoundaryState::kBounded;
    tensors.push_back({{"dtype", dtype_name(first_[i].dtype)},
                       {"formula", known ? shape_text(formulas_[i].shape) : ""},
                       {"shape", first_[i].shape},
                       {"bytes", byte_count(first_[i])}});
  }
  found["boundary"] = {
      {"state", state_name(weakest_)}, {"tensors", std::move(tensors)}, {"obstacle", obstacle_}};
  return found;
}

}  // namespace preshape
