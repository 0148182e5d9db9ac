#pragma once

#include <map>
#include <string>
#include <vector>

#include "pp/protocol/entry.h"
#include "shape_infer/cache/cache.h"

namespace preshape {

/// One rank's copy of the entries of one stage. The stage's owner fills it from its cache and its
/// traces, and publishes each case once; the other ranks absorb them, in the same order.
class StageBook {
 public:
  /// On the owner: makes `key` current, reading its entry from the cache if it is new.
  void open(const CacheKey& key, const Cache& cache);
  /// On the owner: keeps a new case, and stores it beside any that other processes have stored.
  void record(Case traced, const Cache& cache);
  /// On the owner: the current key, and what the other ranks have not been told.
  Json publish();
  void absorb(const Json& published);

  /// Returns to a key that was current before.
  void select(const std::string& id) { id_ = id; }
  const std::string& id() const { return id_; }
  const std::string& label() const { return label_; }
  Entry& entry() { return entries_[id_]; }
  const Entry* find_entry() const;

  /// Why the stage was traced in this step; empty if it was not.
  const std::string& miss() const { return miss_; }
  void begin_step();

  /// Appends each entry, with its key, in the form of a checkpoint.
  void save(Json::Array& entries) const;
  /// Adds one such entry to the cache.
  static void restore(const Json& saved, const Cache& cache);

 private:
  std::string id_;
  std::string label_;
  std::string miss_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, CacheKey> keys_;
  Json::Array unpublished_;
};

}  // namespace preshape
