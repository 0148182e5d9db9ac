// A StageEntry as it is saved, and as it meets what other processes have saved.
#include <algorithm>

#include "pp/protocol/json.h"
#include "pp/protocol/predict/stage_entry.h"
#include "shape_infer/support/error.h"

namespace preshape {

PRESHAPE_JSON_FIELDS(Sample, inputs, outputs)
PRESHAPE_JSON_FIELDS(InputProfile, varying, shapes, ranges)

Json StageEntry::save() const {
  Json json = {{"cases", Json::array()},
               {"seen", Json::array()},
               {"contexts", contexts_},
               {"ignores_context", ignores_context_},
               {"corrected", corrected_}};
  for (const Traced& each : cases_) json["cases"].push_back(each.found);
  for (const auto& [name, known] : families_) {
    json["seen"].push_back({{"family", name},
                            {"obstacle", known.obstacle},
                            {"varies", known.varies},
                            {"samples", known.samples}});
  }
  if (!profiles_) return json;
  Json& profiles = json["habits"] = Json::array();
  for (const auto& [layout, profile] : *profiles_) {
    profiles.emplace_back(Json{{"layout", layout}}).update(profile);
  }
  return json;
}

StageEntry StageEntry::load(const Json& json) {
  StageEntry loaded;
  for (Case& each : json.at("cases").get<std::vector<Case>>()) {
    loaded.cases_.push_back({std::move(each)});
  }
  if (!json.contains("seen")) return loaded;  // A checkpoint of version 1.
  for (const Json& saved : json.at("seen").get<Json::array_t>()) {
    const auto name = saved.at("family").get<std::string>();
    Family& known = loaded.families_[name];
    saved.at("obstacle").get_to(known.obstacle);
    saved.at("varies").get_to(known.varies);
    saved.at("samples").get_to(known.samples);
    for (const auto& [inputs, outputs] : known.samples) {
      if (inputs.integers < 0 || inputs.integers > std::ssize(inputs.tensors)) {
        throw Error("a sample has more integers than inputs");
      }
      const auto rank = [](const BoundTensor& tensor) { return tensor.shape.size(); };
      if (inputs.family() != name ||
          !std::ranges::equal(inputs.tensors, known.samples[0].inputs.tensors, {}, rank, rank)) {
        throw Error("a sample is not of the family that lists it");
      }
    }
    if (!known.varies && !known.samples.empty()) known.fitted = fit(known.samples);
  }
  json.at("contexts").get_to(loaded.contexts_);
  json.at("ignores_context").get_to(loaded.ignores_context_);
  json.at("corrected").get_to(loaded.corrected_);
  if (!json.contains("habits")) return loaded;
  InputProfiles& profiles = loaded.profiles_.emplace();
  for (const Json& each : json.at("habits").get<Json::array_t>()) {
    each.get_to(profiles[each.at("layout").get<std::string>()]);
  }
  return loaded;
}

bool StageEntry::disproves(const StageEntry& other) const {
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

bool StageEntry::contradicts(const StageEntry& other) const {
  return disproves(other) || other.disproves(*this);
}

void StageEntry::merge(const StageEntry& other) {
  if (ignores_context_ != other.ignores_context_) {
    if (other.ignores_context_) *this = other;
    return;
  }
  if (!profiles_) profiles_ = other.profiles_;
  std::set<std::string> texts;
  for (const Traced& each : cases_) texts.insert(one_line(each.found));
  for (const Traced& each : other.cases_) {
    if (!texts.contains(one_line(each.found))) cases_.insert(cases_.begin(), {each.found});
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
