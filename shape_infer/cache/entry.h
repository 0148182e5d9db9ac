#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shape_infer/cache/cache.h"
#include "shape_infer/support/json.h"

namespace preshape {

/// The file <digest of label>-<key id>.entry, which holds two lines:
///
///     preshape-cache 1 <digest of the second line>
///     {"label": text, "parts": [[name, digest], ...], "written": microseconds, "value": any}
struct CacheEntry {
  CacheKey key;
  /// Microseconds since the Unix epoch.
  int64_t written = 0;
  Json value;
};

/// An entry, or a draft of one that a writer has not renamed.
struct CacheFile {
  std::filesystem::path path;
  uintmax_t bytes = 0;
  std::filesystem::file_time_type used;
  bool draft = false;
};

std::string entry_name(const CacheKey& key);
std::string encode_entry(const CacheEntry& entry);
/// Nothing if the file is missing, damaged, of another version, or not under its own name.
std::optional<CacheEntry> read_entry(const std::filesystem::path& path);

/// The regular files that are named as preshape names them, least recently used first.
std::vector<CacheFile> cache_files(const std::filesystem::path& folder,
                                   std::optional<std::string_view> label = std::nullopt);

/// The names of the parts that only one key has, or whose digests differ; sorted.
std::vector<std::string> differing_parts(const CacheKey& left, const CacheKey& right);

}  // namespace preshape
