#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>

#include "shape_infer/cache/entry.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"
#include "tools/cli/command.h"

namespace preshape::cli {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDifferencesShown = 4;
/// The part of a live stage's key that holds the classes and names of its modules.
constexpr std::string_view kModuleTree = "module tree";

std::string short_id(const CacheEntry& entry) { return entry.key.id().substr(0, 12); }

void print(const std::string& line) { std::puts(printable(line).c_str()); }

std::string size_text(uintmax_t bytes) {
  if (bytes < 10'000) return cat(bytes, " B");
  return bytes < 10'000'000 ? cat(bytes >> 10U, " KiB") : cat(bytes >> 20U, " MiB");
}

std::string age_text(const CacheEntry& entry) {
  const int64_t now = std::chrono::system_clock::now().time_since_epoch() / std::chrono::seconds(1);
  const int64_t seconds = std::max<int64_t>(0, now - (entry.written / 1'000'000));
  if (seconds < 120) return cat(seconds, " s ago");
  if (seconds < 7200) return cat(seconds / 60, " min ago");
  return seconds < 172'800 ? cat(seconds / 3600, " h ago") : cat(seconds / 86'400, " days ago");
}

/// The readable entries by label, newest first.
std::map<std::string, std::vector<CacheEntry>> entries_of(const fs::path& folder) {
  std::map<std::string, std::vector<CacheEntry>> labels;
  for (const CacheFile& file : cache_files(folder)) {
    if (auto entry = read_entry(file.path)) {
      labels[entry->key.label].push_back({entry->key, entry->written});
    }
  }
  for (auto& [label, entries] : labels) {
    std::ranges::sort(entries, std::greater(), &CacheEntry::written);
  }
  if (labels.empty()) print(cat("no entries in ", folder.string()));
  return labels;
}

void stats(const fs::path& folder) {
  const uintmax_t limit = cache_limit_bytes();
  const std::vector<CacheFile> files = cache_files(folder);
  uintmax_t bytes = 0;
  size_t readable = 0;
  for (const CacheFile& file : files) {
    bytes += file.bytes;
    readable += read_entry(file.path) ? 1 : 0;
  }
  print(cat("folder    ", folder.string()));
  print(cat("entries   ", readable));
  print(cat("unusable  ", files.size() - readable));
  print(cat("size      ", size_text(bytes), " of ", size_text(limit)));
}

void list(const fs::path& folder) {
  for (const auto& [label, entries] : entries_of(folder)) {
    for (const CacheEntry& entry : entries) {
      print(cat(short_id(entry), "  ", label, ", written ", age_text(entry)));
    }
  }
}

/// Unrelated models often have classes of the same name, and so share a label.
bool is_another_model(const std::vector<std::string>& differences) {
  return differences.size() > kDifferencesShown && std::ranges::count(differences, kModuleTree) > 0;
}

/// Compares each label's newest entry with the one that it most resembles.
void explain(const fs::path& folder) {
  for (const auto& [label, entries] : entries_of(folder)) {
    const CacheEntry& newest = entries.front();
    if (entries.size() == 1) {
      print(cat(label, ": one entry, written ", age_text(newest), "; nothing to compare"));
      continue;
    }
    const auto distance = [&](const CacheEntry& other) {
      const std::vector<std::string> names = differing_parts(newest.key, other.key);
      return std::pair(is_another_model(names), names.size());
    };
    const CacheEntry& nearest =
        *std::ranges::min_element(entries.begin() + 1, entries.end(), {}, distance);
    std::vector<std::string> names = differing_parts(newest.key, nearest.key);
    const std::string heading = cat(label, ": missed ", age_text(newest));
    if (is_another_model(names)) {
      print(heading + ", because it is another model than the earlier entries");
      continue;
    }
    print(cat(heading, "; the nearest entry, ", short_id(nearest), ", differs in:"));
    const size_t count = names.size();
    names.resize(std::min(count, kDifferencesShown));
    for (const std::string& name : names) print("  " + name);
    if (count > names.size()) print(cat("  and ", count - names.size(), " more"));
  }
}

void clear(const fs::path& folder) {
  size_t removed = 0;
  for (const CacheFile& file : cache_files(folder)) {
    std::error_code failed;
    removed += fs::remove(file.path, failed) ? 1 : 0;
    if (failed) {
      throw Error(cat("cannot remove ", printable(file.path.string()), ": ", failed.message()));
    }
  }
  print(cat("removed ", removed, removed == 1 ? " file" : " files", " from ", folder.string()));
}

int run(const Arguments& arguments) {
  const std::map<std::string, void (*)(const fs::path&)> actions = {
      {"stats", stats}, {"list", list}, {"explain", explain}, {"clear", clear}};
  const std::string name = join(arguments.positional, " ");
  if (!actions.contains(name)) {
    throw Error(
        cat('"', printable(name), "\" is not an action; use stats, list, explain or clear"));
  }
  const fs::path folder = default_cache_folder();
  std::error_code failed;
  const fs::directory_iterator opened(folder, failed);
  if (failed && failed != std::errc::no_such_file_or_directory) {
    throw Error(cat("cannot read the cache ", printable(folder.string()), ": ", failed.message()));
  }
  actions.at(name)(folder);
  return 0;
}

const bool kAdded = add_command({
    .name = "cache",
    .help = "Inspect or clear the cache in PRESHAPE_CACHE_DIR",
    .positional = "ACTION",
    .positional_help = "stats, list, explain (why the last miss happened) or clear",
    .examples = {"preshape cache stats", "preshape cache explain"},
    .run = run,
});

}  // namespace
}  // namespace preshape::cli
