#include "pp/protocol/shelf.h"

#include "shape_infer/support/error.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr int64_t kCheckpointVersion = 2;

std::optional<Predictor> read(const std::optional<Json>& stored) {
  try {
    if (stored) return Predictor::load(*stored);
  } catch (const Error& error) {
    log::debug(cat("ignoring a cache entry: ", error.what()));
  }
  return std::nullopt;
}

}  // namespace

Json to_json(const Checkpoint& checkpoint) {
  Json::Array entries;
  for (const auto& [id, entry] : checkpoint.entries) entries.push_back(entry);
  return Json::Object{{"format", "preshape-checkpoint"},
                      {"version", kCheckpointVersion},
                      {"plan", checkpoint.plan ? to_json(*checkpoint.plan) : Json()},
                      {"entries", std::move(entries)}};
}

Checkpoint checkpoint_from_json(const Json& json) {
  if (json.at("format").string() != "preshape-checkpoint") {
    throw Error("this is not a plan from a checkpoint");
  }
  const int64_t version = json.at("version").integer();
  if (version < 1 || version > kCheckpointVersion) {
    throw Error(cat("the checkpoint's plan has format version ", version,
                    ", but this release reads up to ", kCheckpointVersion, "; upgrade preshape"));
  }
  Checkpoint checkpoint;
  if (!json.at("plan").is_null()) checkpoint.plan = plan_from_json(json.at("plan"));
  for (const Json& entry : json.at("entries").array()) {
    const std::string& id = entry.at("id").string();
    checkpoint.entries[id] =
        Predictor::load(entry).save().set("label", entry.at("label").string()).set("id", id);
  }
  return checkpoint;
}

CacheKey Shelf::own_key(const CacheKey& key) const {
  return {cat(key.label, " on rank ", rank_), key.parts};
}

void Shelf::restore(const std::map<std::string, Json>& entries) {
  for (const auto& [id, entry] : entries) restored_[id] = entry;
}

Predictor Shelf::open(const CacheKey& key) const {
  if (std::optional<Predictor> own = read(cache_.find(own_key(key)))) return std::move(*own);
  Predictor shared = read(cache_.find(key)).value_or(Predictor());
  const auto found = restored_.find(key.id());
  if (found == restored_.end()) return shared;
  Predictor restored = Predictor::load(found->second);
  if (restored.corrected() == 0 && !restored.contradicts(shared)) restored.merge(shared);
  return restored;
}

void Shelf::save(const CacheKey& key, const Predictor& predictor) const {
  if (cache_.find(own_key(key))) return cache_.store(own_key(key), predictor.save());
  const std::optional<Predictor> shared = read(cache_.reload(key));
  if (!shared) cache_.store(key, predictor.save());
  // A correction must also outrank the checkpoint that the next run may load again.
  if (predictor.corrected() != 0 || (shared && predictor.contradicts(*shared))) {
    return cache_.store(own_key(key), predictor.save());
  }
  if (!shared) return;
  Predictor merged = predictor;
  merged.merge(*shared);
  if (const Json json = merged.save(); json.dump() != shared->save().dump())
    cache_.store(key, json);
}

std::string Shelf::explain_miss(const CacheKey& key) const {
  std::vector<std::string> parts = cache_.changed_parts(key);
  parts.resize(std::min<size_t>(parts.size(), 3));
  return parts.empty() ? "not cached" : cat("changed: ", join(parts));
}

}  // namespace preshape
