#include "pp/protocol/predict/entry_store.h"

#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr int64_t kCheckpointVersion = 2;

std::optional<StageEntry> read(const std::optional<Json>& stored) {
  try {
    if (stored) return StageEntry::load(*stored);
  } catch (const Error& error) {
    log::debug(cat("ignoring a cache entry: ", error.what()));
  }
  return std::nullopt;
}

}  // namespace

std::string entry_text(const StageEntry& entry, const std::string& label, const std::string& id) {
  Json json = entry.save();
  json.update({{"label", label}, {"id", id}});
  return one_line(json);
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
        entry_text(StageEntry::load(entry), entry.at("label").get<std::string>(), id);
  }
  return checkpoint;
}

CacheKey EntryStore::own_key(const CacheKey& key) const {
  return {cat(key.label, " on rank ", rank_), key.parts};
}

void EntryStore::restore(const std::map<std::string, std::string>& entries) {
  for (const auto& [id, entry] : entries) restored_[id] = entry;
}

StageEntry EntryStore::open(const CacheKey& key) const {
  if (std::optional<StageEntry> own = read(cache_.find(own_key(key)))) return std::move(*own);
  StageEntry shared = read(cache_.find(key)).value_or(StageEntry());
  const auto found = restored_.find(key.id());
  if (found == restored_.end()) return shared;
  StageEntry restored = StageEntry::load(parse_json(found->second));
  if (restored.corrected() == 0 && !restored.contradicts(shared)) restored.merge(shared);
  return restored;
}

void EntryStore::save(const CacheKey& key, const StageEntry& entry) const {
  if (cache_.find(own_key(key))) return cache_.store(own_key(key), entry.save());
  const std::optional<StageEntry> shared = read(cache_.reload(key));
  if (!shared) cache_.store(key, entry.save());
  // A correction must also outrank the checkpoint that the next run may load again.
  if (entry.corrected() != 0 || (shared && entry.contradicts(*shared))) {
    return cache_.store(own_key(key), entry.save());
  }
  if (!shared) return;
  StageEntry merged = entry;
  merged.merge(*shared);
  if (const Json json = merged.save(); json != shared->save()) cache_.store(key, json);
}

std::string EntryStore::explain_miss(const CacheKey& key) const {
  std::vector<std::string> parts = cache_.changed_parts(key);
  parts.resize(std::min<size_t>(parts.size(), 3));
  return parts.empty() ? "not cached" : cat("changed: ", join(parts));
}

}  // namespace preshape
