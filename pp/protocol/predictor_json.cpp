// A Predictor as it is saved, and as it meets what other processes have saved.
#include <algorithm>

#include "pp/protocol/predictor.h"
#include "shape_infer/support/error.h"

namespace preshape {

Json Predictor::save() const {
  Json::Array cases;
  for (const Traced& each : cases_) cases.push_back(to_json(each.found));
  Json::Array seen;
  for (const auto& [name, known] : families_) {
    Json::Array samples;
    for (const Sample& each : known.samples) {
      samples.emplace_back(
          Json::Object{{"inputs", to_json(each.inputs)}, {"outputs", to_json(each.outputs)}});
    }
    seen.emplace_back(Json::Object{{"family", name},
                                   {"obstacle", known.obstacle},
                                   {"varies", known.varies},
                                   {"samples", std::move(samples)}});
  }
  Json json = Json::Object{{"cases", std::move(cases)},
                           {"seen", std::move(seen)},
                           {"contexts", Json::array_of(contexts_)},
                           {"ignores_context", ignores_context_},
                           {"corrected", corrected_}};
  if (habits_) json.set("habits", to_json(*habits_));
  return json;
}

Predictor Predictor::load(const Json& json) {
  Predictor loaded;
  for (const Json& each : json.at("cases").array()) loaded.cases_.push_back({case_from_json(each)});
  if (json.find("seen") == nullptr) return loaded;  // A checkpoint of version 1.
  for (const Json& saved : json.at("seen").array()) {
    const std::string& name = saved.at("family").string();
    Family& known = loaded.families_[name];
    known.obstacle = saved.at("obstacle").string();
    known.varies = saved.at("varies").boolean();
    for (const Json& each : saved.at("samples").array()) {
      known.samples.push_back(
          {stage_inputs_from_json(each.at("inputs")), payload_from_json(each.at("outputs"))});
      const auto rank = [](const BoundTensor& tensor) { return tensor.shape.size(); };
      const StageInputs& inputs = known.samples.back().inputs;
      if (inputs.family() != name ||
          !std::ranges::equal(inputs.tensors, known.samples[0].inputs.tensors, {}, rank, rank)) {
        throw Error("a sample is not of the family that lists it");
      }
    }
    if (!known.varies && !known.samples.empty()) known.fitted = fit(known.samples);
  }
  for (const Json& each : json.at("contexts").array()) loaded.contexts_.push_back(each.string());
  loaded.ignores_context_ = json.at("ignores_context").boolean();
  loaded.corrected_ = json.at("corrected").integer();
  if (const Json* habits = json.find("habits")) loaded.habits_ = habits_from_json(*habits);
  return loaded;
}

bool Predictor::disproves(const Predictor& other) const {
  for (const auto& [name, known] : families_) {
    for (const Sample& seen : known.samples) {
      const bool stands = other.traced(seen.inputs) || other.has_seen(seen.inputs);
      if (!stands || (known.varies && other.varies(seen.inputs))) continue;
      if (known.varies != other.varies(seen.inputs) ||
          !same_types(other.predict(seen.inputs, true).payload, seen.outputs) ||
          (!known.obstacle.empty() && !traced(seen.inputs) && other.traced(seen.inputs))) {
        return true;
      }
    }
  }
  return false;
}

bool Predictor::contradicts(const Predictor& other) const {
  return disproves(other) || other.disproves(*this);
}

void Predictor::merge(const Predictor& other) {
  if (ignores_context_ != other.ignores_context_) {
    if (other.ignores_context_) *this = other;
    return;
  }
  if (!habits_) habits_ = other.habits_;
  std::set<std::string> texts;
  for (const Traced& each : cases_) texts.insert(to_json(each.found).dump());
  for (const Traced& each : other.cases_) {
    if (!texts.contains(to_json(each.found).dump())) cases_.insert(cases_.begin(), {each.found});
  }
  for (const std::string& context : other.contexts_) {
    if (std::ranges::count(contexts_, context) == 0) contexts_.push_back(context);
  }
  for (const auto& [name, theirs] : other.families_) {
    Family& ours = families_[name];
    if (ours.obstacle.empty()) ours.obstacle = theirs.obstacle;
    ours.varies = ours.varies || theirs.varies;
    if (theirs.samples.size() <= ours.samples.size()) continue;
    ours.samples = theirs.samples;
    ours.fitted = theirs.fitted;
  }
}

}  // namespace preshape
