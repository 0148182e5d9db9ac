#include "shape_infer/cache/entry.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxEntryBytes = size_t{64} << 20U;
constexpr size_t kDigits = 32;
constexpr std::string_view kSuffix = ".entry";
constexpr size_t kNameLength = (2 * kDigits) + 1 + kSuffix.size();

std::string first_line(std::string_view body) {
  return cat("preshape-cache 1 ", digest(body), '\n');
}

using Parts = std::set<std::pair<std::string, std::string>>;

Parts sorted_parts(const CacheKey& key) {
  Parts parts;
  for (const KeyPart& part : key.parts) parts.emplace(part.name, part.digest);
  return parts;
}

/// An entry's name, or that followed by the ".<number>.tmp" of write_file's drafts.
bool is_own_name(std::string_view name) {
  constexpr std::string_view kHex = "0123456789abcdef";
  if (name.size() < kNameLength || name.find_first_not_of(kHex) != kDigits ||
      name[kDigits] != '-' || name.find_first_not_of(kHex, kDigits + 1) != (2 * kDigits) + 1 ||
      !name.substr(0, kNameLength).ends_with(kSuffix)) {
    return false;
  }
  const std::string_view rest = name.substr(kNameLength);
  return rest.empty() || (rest.ends_with(".tmp") && rest.starts_with('.') &&
                          rest.find_first_not_of("0123456789", 1) == rest.size() - 4);
}

}  // namespace

std::string CacheKey::id() const {
  return digest(one_line(Json::array({label, sorted_parts(*this)})));
}

std::string entry_name(const CacheKey& key) {
  return cat(digest(key.label), '-', key.id(), kSuffix);
}

std::string encode_entry(const CacheEntry& entry) {
  const Json json = {{"label", entry.key.label},
                     {"parts", sorted_parts(entry.key)},
                     {"written", entry.written},
                     {"value", entry.value}};
  const std::string body = one_line(json) + '\n';
  return first_line(body) + body;
}

std::optional<CacheEntry> read_entry(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return std::nullopt;
  try {
    const std::string bytes = read_file(path, kMaxEntryBytes);
    const std::string_view body = std::string_view(bytes).substr(bytes.find('\n') + 1);
    if (!bytes.starts_with(first_line(body))) return std::nullopt;
    const Json json = parse_json(body);
    CacheEntry entry{
        {json.at("label").get<std::string>()}, json.at("written").get<int64_t>(), json.at("value")};
    for (const auto& [name, value] : json.at("parts").get<Parts>()) {
      entry.key.parts.push_back({name, value});
    }
    if (path.filename() != entry_name(entry.key)) return std::nullopt;
    return entry;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::vector<CacheFile> cache_files(const fs::path& folder, std::optional<std::string_view> label) {
  const std::string prefix = label ? digest(*label) : "";
  std::vector<CacheFile> files;
  std::error_code failed;
  for (fs::directory_iterator item(folder, failed), end; !failed && item != end;
       item.increment(failed)) {
    const std::string name = item->path().filename();
    if (!name.starts_with(prefix) || !is_own_name(name)) continue;
    // Another process may remove the file at any moment.
    std::error_code gone;
    const uintmax_t bytes = item->file_size(gone);
    if (gone) continue;
    const fs::file_time_type used = item->last_write_time(gone);
    if (!gone) files.push_back({item->path(), bytes, used, name.size() > kNameLength});
  }
  std::ranges::sort(files, {}, &CacheFile::used);
  return files;
}

std::vector<std::string> differing_parts(const CacheKey& left, const CacheKey& right) {
  std::vector<std::pair<std::string, std::string>> parts;
  std::ranges::set_symmetric_difference(sorted_parts(left), sorted_parts(right),
                                        std::back_inserter(parts));
  std::vector<std::string> names;
  for (const auto& part : parts) {
    if (names.empty() || names.back() != part.first) names.push_back(part.first);
  }
  return names;
}

}  // namespace preshape
