#include "pp/protocol/stage_book.h"

#include <algorithm>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

Entry read_entry(const std::optional<Json>& stored) {
  try {
    return stored ? entry_from_json(*stored) : Entry();
  } catch (const Error& error) {
    log::debug(cat("ignoring a cache entry: ", error.what()));
    return {};
  }
}

void merge_into_cache(const CacheKey& key, const Entry& entry, const Cache& cache) {
  Entry merged = read_entry(cache.reload(key));
  bool grew = false;
  for (const Case& traced : entry.cases()) grew = merged.add(traced) || grew;
  merged.trim();
  if (grew) cache.store(key, to_json(merged));
}

// A checkpoint's entries are filed by key id alone, which is all that other ranks are told.
CacheKey checkpoint_key(const std::string& label, const std::string& id) {
  return {label, {{"restored from a checkpoint", id}}};
}

}  // namespace

void StageBook::open(const CacheKey& key, const Cache& cache) {
  id_ = key.id();
  label_ = key.label;
  if (!keys_.emplace(id_, key).second) return;
  Entry& opened = entry() = read_entry(cache.find(key));
  const Entry restored = read_entry(cache.find(checkpoint_key(label_, id_)));
  for (const Case& traced : restored.cases()) opened.add(traced);
  unpublished_ = to_json(opened).array();
}

void StageBook::record(Case traced, const Cache& cache) {
  const CacheKey& key = keys_.at(id_);
  if (miss_.empty()) {
    std::vector<std::string> parts;
    if (entry().cases().empty()) parts = cache.changed_parts(key);
    parts.resize(std::min<size_t>(parts.size(), 3));
    miss_ = !parts.empty()            ? cat("changed: ", join(parts))
            : entry().cases().empty() ? "not cached"
                                      : "new inputs";
  }
  unpublished_.push_back(to_json(traced));
  entry().add(std::move(traced));
  merge_into_cache(key, entry(), cache);
}

Json StageBook::publish() {
  return Json::Object{
      {"id", id_}, {"label", label_}, {"miss", miss_}, {"cases", std::exchange(unpublished_, {})}};
}

void StageBook::absorb(const Json& published) {
  id_ = published.at("id").string();
  label_ = published.at("label").string();
  miss_ = published.at("miss").string();
  for (const Json& traced : published.at("cases").array()) entry().add(case_from_json(traced));
}

const Entry* StageBook::find_entry() const {
  const auto found = entries_.find(id_);
  return found == entries_.end() ? nullptr : &found->second;
}

void StageBook::begin_step() {
  miss_.clear();
  for (auto& [id, known] : entries_) known.trim();
}

void StageBook::save(Json::Array& entries) const {
  for (const auto& [id, known] : entries_) {
    if (known.cases().empty()) continue;
    entries.emplace_back(Json::Object{{"label", label_}, {"id", id}, {"cases", to_json(known)}});
  }
}

void StageBook::restore(const Json& saved, const Cache& cache) {
  merge_into_cache(checkpoint_key(saved.at("label").string(), saved.at("id").string()),
                   entry_from_json(saved.at("cases")), cache);
}

}  // namespace preshape
