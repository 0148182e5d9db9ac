#include "pp/protocol/understudy.h"

#include <algorithm>

#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

Json handed_on(const Payload& payload) {
  return {{"tensors", payload.tensors}, {"nesting", payload.nesting}, {"values", payload.values}};
}

Payload taken_over(const Json& json) {
  return {json.at("tensors").get<Signature>(), json.at("nesting").get<std::string>(),
          json.at("values").get<std::vector<int64_t>>()};
}

}  // namespace

void Understudy::hear(const Json& json) {
  Forecast forecast{.step = json.at("step").get<std::string>(),
                    .plan_inputs = json.at("plan_inputs").get<std::vector<Shapes>>(),
                    .compiles = json.at("compiles").get<bool>(),
                    .varying = json.at("varying").get<std::vector<Sizes>>()};
  for (const Json& each : json.at("microbatches")) {
    forecast.microbatches.push_back(
        {static_cast<BoundaryState>(each.at("state").get<int64_t>()), taken_over(each)});
  }
  upstream_.reset();
  upstream_.announce(std::move(forecast));
}

void Understudy::receive(const Json& outputs) {
  for (size_t m = 0; m < outputs.size(); ++m) {
    upstream_.send(Direction::kForward, static_cast<int64_t>(m), taken_over(outputs[m]));
  }
}

Prediction Understudy::foreseen(int64_t microbatch) const {
  const Prediction& sent = machine_->downstream(stage_)->forecast()->microbatches.at(microbatch);
  if (sent.state == BoundaryState::kPromised) return sent;
  const Forecast* heard = upstream_.forecast();
  return machine_->stage(stage_).foresee(microbatch,
                                         !heard || heard->microbatches.at(microbatch).exact());
}

Json Understudy::forecast(bool over) const {
  const Forecast* sent = machine_->downstream(stage_)->forecast();
  if (!over && !(sent && std::ranges::all_of(sent->microbatches, &Prediction::exact))) return {};
  Json microbatches = Json::array();
  for (int64_t m = 0; m < std::ssize(sent->microbatches); ++m) {
    const Prediction each = over ? foreseen(m) : sent->microbatches[m];
    microbatches.push_back(handed_on(each.payload));
    microbatches.back()["state"] = static_cast<int64_t>(each.state);
  }
  return {{"step", sent->step},
          {"microbatches", std::move(microbatches)},
          {"plan_inputs", sent->plan_inputs},
          {"compiles", sent->compiles},
          {"varying", sent->varying}};
}

Json Understudy::outputs() const {
  Json all = Json::array();
  const Boundary& boundary = *machine_->downstream(stage_);
  for (int64_t m = 0; boundary.activations(m) != nullptr; ++m) {
    all.push_back(handed_on(*boundary.activations(m)));
  }
  return all;
}

Json Understudy::findings() {
  const Boundary* boundary = machine_->downstream(stage_);
  if (!not_primed_) {
    not_primed_ = machine_->preparer(stage_).outlook();
    if (boundary != nullptr) first_ = boundary->activations(0)->tensors;
  }
  Json found = {
      {"boundary", nullptr}, {"primed", not_primed_->empty()}, {"not_primed", *not_primed_}};
  if (boundary == nullptr) return found;
  const Forecaster& stage = machine_->stage(stage_);
  for (int64_t m = 0; boundary->activations(m) != nullptr; ++m) {
    weakest_ = std::max(weakest_, foreseen(m).state);
  }
  if (obstacle_.empty()) obstacle_ = stage.obstacle();
  // A formula may have been fitted only once there were several lengths.
  const std::vector<TensorSpec> latest = stage.output_formulas();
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
