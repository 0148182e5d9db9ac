#include "pp/protocol/shelf.h"

#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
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

std::string entry_text(const Predictor& predictor, const std::string& label,
                       const std::string& id) {
  Json entry = predictor.save();
  entry.update({{"label", label}, {"id", id}});
  return one_line(entry);
}

std::string checkpoint_text(const Checkpoint& checkpoint) {
  Json entries = Json::array();
  for (const auto& [id, entry] : checkpoint.entries) entries.push_back(parse_json(entry));
  return one_line({{"format", "preshape-checkpoint"},
                   {"version", kCheckpointVersion},
                   {"plan", checkpoint.plan},
                   {"entries", std::move(entries)}});
}

Checkpoint parse_checkpoint(std::string_view text) {
  const Json json = parse_json(text);
  if (json.at("format").get<std::string>() != "preshape-checkpoint") {
    throw Error("this is not a plan from a checkpoint");
  }
  const int64_t version = json.at("version").get<int64_t>();
  if (version < 1 || version > kCheckpointVersion) {
    throw Error(cat("the checkpoint's plan has format version ", version,
                    ", but this release reads up to ", kCheckpointVersion, "; upgrade preshape"));
  }
  Checkpoint checkpoint{json.at("plan").get<std::optional<Plan>>()};
  for (const Json& entry : json.at("entries").get<Json::array_t>()) {
    const auto id = entry.at("id").get<std::string>();
    checkpoint.entries[id] =
        entry_text(Predictor::load(entry), entry.at("label").get<std::string>(), id);
  }
  return checkpoint;
}

CacheKey Shelf::own_key(const CacheKey& key) const {
  return {cat(key.label, " on rank ", rank_), key.parts};
}

void Shelf::restore(const std::map<std::string, std::string>& entries) {
  for (const auto& [id, entry] : entries) restored_[id] = entry;
}

Predictor Shelf::open(const CacheKey& key) const {
  if (std::optional<Predictor> own = read(cache_.find(own_key(key)))) return std::move(*own);
  Predictor shared = read(cache_.find(key)).value_or(Predictor());
  const auto found = restored_.find(key.id());
  if (found == restored_.end()) return shared;
  Predictor restored = Predictor::load(parse_json(found->second));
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
  if (const Json json = merged.save(); json != shared->save()) cache_.store(key, json);
}

std::string Shelf::explain_miss(const CacheKey& key) const {
  std::vector<std::string> parts = cache_.changed_parts(key);
  parts.resize(std::min<size_t>(parts.size(), 3));
  return parts.empty() ? "not cached" : cat("changed: ", join(parts));
}

}  // namespace preshape
