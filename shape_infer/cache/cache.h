#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shape_infer/support/json_fwd.h"

namespace preshape {

/// One named thing that a cached result depends on, such as "autocast" or "code: MyBlock.forward".
struct KeyPart {
  std::string name;
  std::string digest;
};

struct CacheKey {
  /// What is cached, for people: "stage 1 of 4 (LlamaModel)" or "plan of model.pt2". Entries with
  /// one label are versions of one thing: a miss is explained among them.
  std::string label;
  std::vector<KeyPart> parts;

  /// A digest of the label and the parts, whatever their order.
  std::string id() const;
};

/// An in-process memo over a folder of entries. It is disposable, so no method throws: a bad entry
/// is a miss, and a folder that cannot be written costs one warning. Any number of threads and
/// processes may share a folder, with no file locks.
class Cache {
 public:
  explicit Cache(std::filesystem::path folder);

  std::optional<Json> find(const CacheKey& key) const;
  /// Reads the folder even if the memo has the entry, to see what other processes added.
  std::optional<Json> reload(const CacheKey& key) const;
  void store(const CacheKey& key, const Json& value) const;
  /// The names of the parts in which `key` differs from the closest entry with its label.
  std::vector<std::string> changed_parts(const CacheKey& key) const;

 private:
  std::filesystem::path folder_;
};

/// PRESHAPE_CACHE_DIR, else $XDG_CACHE_HOME/preshape, else ~/.cache/preshape.
std::filesystem::path default_cache_folder();

/// PRESHAPE_CACHE_MB, else 256 MiB: above it, a store removes the least recently used entries.
/// Throws Error if the variable is not a positive number.
uintmax_t cache_limit_bytes();

}  // namespace preshape
