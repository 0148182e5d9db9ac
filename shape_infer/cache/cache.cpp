#include "shape_infer/cache/cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <charconv>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "shape_infer/cache/entry.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

namespace fs = std::filesystem;

constexpr double kDefaultMegabytes = 256;
constexpr double kMaxMegabytes = 1e9;
/// No live writer keeps a draft this long.
constexpr std::chrono::hours kDraftLife(1);

/// What this process knows of one folder.
struct Memo {
  /// By entry name.
  std::map<std::string, Json> values;
  bool warned = false;
};

std::mutex memo_mutex;
std::map<std::string, Memo> memos;

template <typename Action>
auto with_memo(const fs::path& folder, const Action& action) {
  const std::scoped_lock lock(memo_mutex);
  return action(memos[folder.string()]);
}

void warn_once(const fs::path& folder, std::string_view reason) {
  if (with_memo(folder, [](Memo& memo) { return std::exchange(memo.warned, true); })) return;
  log::warn(cat("the cache cannot be updated, so later runs may start cold: ", reason));
}

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return trim(value == nullptr ? "" : value);
}

/// A failure shows when the entry is written.
void make_private_folder(const fs::path& folder) {
  std::error_code ignored;
  fs::create_directories((folder.has_filename() ? folder : folder.parent_path()).parent_path(),
                         ignored);
  ::mkdir(folder.c_str(), 0700);
}

/// Removes abandoned drafts, and the least recently used entries above the limit.
void shrink(const fs::path& folder, uintmax_t limit, const fs::path& keep) {
  const std::vector<CacheFile> files = cache_files(folder);
  uintmax_t total = 0;
  for (const CacheFile& file : files) total += file.bytes;
  const auto abandoned = fs::file_time_type::clock::now() - kDraftLife;
  for (const CacheFile& file : files) {
    if (file.draft ? file.used > abandoned : total <= limit || file.path == keep) continue;
    std::error_code ignored;
    fs::remove(file.path, ignored);
    total -= file.bytes;
  }
}

}  // namespace

Cache::Cache(fs::path folder) : folder_(std::move(folder)) {}

std::optional<Json> Cache::find(const CacheKey& key) const {
  const std::string name = entry_name(key);
  std::optional<Json> known = with_memo(folder_, [&](Memo& memo) {
    const auto found = memo.values.find(name);
    return found == memo.values.end() ? std::nullopt : std::optional(found->second);
  });
  return known ? known : reload(key);
}

std::optional<Json> Cache::reload(const CacheKey& key) const {
  const std::string name = entry_name(key);
  std::optional<CacheEntry> entry = read_entry(folder_ / name);
  if (!entry) return std::nullopt;
  // Eviction goes by modification time, since many file systems keep no access time.
  ::utimensat(AT_FDCWD, (folder_ / name).c_str(), nullptr, 0);
  with_memo(folder_, [&](Memo& memo) { memo.values[name] = entry->value; });
  return std::move(entry->value);
}

void Cache::store(const CacheKey& key, const Json& value) const {
  const std::string name = entry_name(key);
  with_memo(folder_, [&](Memo& memo) { memo.values[name] = value; });
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  try {
    const uintmax_t limit = cache_limit_bytes();
    make_private_folder(folder_);
    write_file(folder_ / name, encode_entry({key, now / std::chrono::microseconds(1), value}),
               0600);
    shrink(folder_, limit, folder_ / name);
  } catch (const std::exception& error) {
    warn_once(folder_, error.what());
  }
}

std::vector<std::string> Cache::changed_parts(const CacheKey& key) const {
  std::optional<std::vector<std::string>> closest;
  for (const CacheFile& file : cache_files(folder_, key.label)) {
    const std::optional<CacheEntry> entry = read_entry(file.path);
    if (!entry) continue;
    std::vector<std::string> names = differing_parts(key, entry->key);
    if (!closest || names.size() <= closest->size()) closest = std::move(names);
  }
  return closest.value_or(std::vector<std::string>());
}

fs::path default_cache_folder() {
  if (const auto own = variable("PRESHAPE_CACHE_DIR"); !own.empty()) return expand_home(own);
  const std::string_view base = variable("XDG_CACHE_HOME");
  return expand_home(base.empty() ? "~/.cache" : base) / "preshape";
}

uintmax_t cache_limit_bytes() {
  const std::string_view text = variable("PRESHAPE_CACHE_MB");
  double megabytes = kDefaultMegabytes;
  if (!text.empty()) {
    const char* last = std::to_address(text.end());
    const auto [end, code] = std::from_chars(std::to_address(text.begin()), last, megabytes);
    if (code != std::errc() || end != last || !(megabytes > 0 && megabytes <= kMaxMegabytes)) {
      throw Error(cat("PRESHAPE_CACHE_MB must be a positive number of megabytes, but is \"",
                      printable(text), '"'));
    }
  }
  return static_cast<uintmax_t>(megabytes * 1024 * 1024);
}

}  // namespace preshape
