#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "pp/protocol/link/boundary.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

/// The one encoding of the protocol's types. Control messages, cache entries, reports and the
/// bridge to Python all use it. An enum is written by name.
namespace preshape {

inline auto names_of(StepMode) { return std::array{"planned", "shadow", "fallback", "stock"}; }
inline auto names_of(CacheOutcome) { return std::array{"none", "hit", "miss", "plan"}; }
inline auto names_of(BoundaryState) {
  return std::array{"promised", "inferred", "learnt", "bounded", "unknown"};
}
inline auto names_of(Route) {
  return std::array{"as is", "padded", "out of band", "redistributed"};
}
inline auto names_of(Dynamism) { return std::array{"hinted", "automatic", "never", "always"}; }
inline auto names_of(Activation) { return std::array{"off", "on", "shadow", "measure"}; }

template <typename Enum>
  requires requires(Enum value) { names_of(value); }
struct JsonConverter<Enum> {
  static void to_json(Json& json, Enum value) {
    json = names_of(value).at(static_cast<size_t>(value));
  }
  static void from_json(const Json& json, Enum& value) {
    const auto names = names_of(value);
    const auto found = std::ranges::find(names, json.get<std::string>());
    if (found == names.end()) expect(json, false, cat("one of ", join(names)));
    value = static_cast<Enum>(found - names.begin());
  }
};

inline void to_json(Json& json, const Payload& payload) {
  json = {{"tensors", payload.tensors}, {"nesting", payload.nesting}};
  if (!payload.values.empty()) json["values"] = payload.values;
}

inline void from_json(const Json& json, Payload& payload) {
  payload = {json.at("tensors").get<Signature>(), json.at("nesting").get<std::string>(),
             json.value("values", std::string())};
}

inline void to_json(Json& json, const ValueRange& range) { json = {range.least, range.greatest}; }

inline void from_json(const Json& json, ValueRange& range) {
  expect(json, json.size() == 2, "the two ends of a range");
  range = {json.at(0).get<int64_t>(), json.at(1).get<int64_t>()};
}

PRESHAPE_JSON_FIELDS(StageInputs, tensors, context, integers)
PRESHAPE_JSON_FIELDS(Prediction, state, payload)
PRESHAPE_JSON_FIELDS(Crossing, posted, actual, routes)

void to_json(Json& json, const Forecast& forecast);
void from_json(const Json& json, Forecast& forecast);

}  // namespace preshape
