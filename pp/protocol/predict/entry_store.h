#pragma once

#include <map>
#include <optional>
#include <string>

#include "pp/protocol/predict/stage_entry.h"
#include "shape_infer/cache/cache.h"

namespace preshape {

/// What a trainer's checkpoint holds (docs/formats.md).
struct Checkpoint {
  /// The plan that the job was given.
  std::optional<Plan> plan;
  /// By the id of the cache key: the text of StageEntry::save(), with "label" and "id".
  std::map<std::string, std::string> entries;
};

std::string checkpoint_text(const Checkpoint& checkpoint);
/// Throws Error if the text is damaged, or has a newer format.
Checkpoint parse_checkpoint(std::string_view text);
/// Returns the text of one of Checkpoint::entries.
std::string entry_text(const StageEntry& entry, const std::string& label, const std::string& id);

/// Keeps one rank's stage entries between runs.
///
/// Replicas of a stage share one cache entry for as long as they agree. A rank that has corrected
/// or contradicts that entry keeps one of its own, so that no replica undoes another's.
class EntryStore {
 public:
  /// `rank` is the global one.
  EntryStore(std::filesystem::path folder, int64_t rank) : cache_(std::move(folder)), rank_(rank) {}

  /// Adds a checkpoint's entries. open() uses them unless this rank has cached a correction.
  void restore(const std::map<std::string, std::string>& entries);
  const std::map<std::string, std::string>& restored() const { return restored_; }

  StageEntry open(const CacheKey& key) const;
  void save(const CacheKey& key, const StageEntry& entry) const;
  /// Why nothing was found under `key`.
  std::string explain_miss(const CacheKey& key) const;

 private:
  CacheKey own_key(const CacheKey& key) const;

  Cache cache_;
  int64_t rank_;
  std::map<std::string, std::string> restored_;
};

}  // namespace preshape
