#include "tools/cli/warm/file_view.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <ranges>

#include "shape_infer/support/text.h"
#include "tools/cli/command.h"
#include "tools/cli/warm/file_copy.h"

namespace preshape::cli {
namespace {

namespace fs = std::filesystem;
using PathMap = std::map<std::string, std::string>;

/// The kernel's limit for one path.
constexpr int kMaxSymbolicLinks = 40;

std::optional<struct stat> status_of(const std::string& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 ? std::optional(status) : std::nullopt;
}

bool is_folder_at(const std::string& path) {
  const auto status = status_of(path);
  return status && S_ISDIR(status->st_mode);
}

bool is_within(const std::string& path, const std::string& folder) {
  return path == folder || path.starts_with(folder + '/');
}

/// The root folder is the empty string here.
std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

/// Replaces the longest leading part of `path` that is a key of `map`.
std::string translate(const PathMap& map, const std::string& path) {
  for (std::string head = path; !map.empty() && head.starts_with('/'); head = parent_of(head)) {
    if (const auto found = map.find(head); found != map.end()) {
      return found->second + path.substr(head.size());
    }
  }
  return path;
}

/// The entries whose keys lie inside `folder`. The character after '/' is '0'.
auto entries_below(const PathMap& map, const std::string& folder) {
  return std::ranges::subrange(map.lower_bound(folder + '/'), map.lower_bound(folder + '0'));
}

bool is_bytecode(const std::string& path) {
  const std::string name = fs::path(path).filename();
  // PYTHONPYCACHEPREFIX puts these files in other folders.
  return parent_of(path).ends_with("/__pycache__") ||
         (name.ends_with(".pyc") && name.find(".cpython-") != std::string::npos);
}

/// The SQLite database whose journal `path` would be, or the empty string.
std::string database_of(const std::string& path) {
  for (const std::string_view suffix : {"-journal", "-wal", "-shm"}) {
    if (path.ends_with(suffix)) return path.substr(0, path.size() - suffix.size());
  }
  return "";
}

std::string without_digits(std::string text) {
  std::erase_if(text, [](char character) { return character >= '0' && character <= '9'; });
  return text;
}

void prepend_components(std::deque<std::string>& components, const fs::path& path) {
  const fs::path relative = path.relative_path();
  components.insert(components.begin(), relative.begin(), relative.end());
}

}  // namespace

FileView::FileView(const fs::path& workspace) : workspace_(fs::canonical(workspace)) {
  fs::create_directory(workspace_ + "/diverted");
}

FileView::~FileView() {
  for (const std::string& path : abandoned_) {
    std::error_code ignored;
    if (is_own(path) && translate(locations_, path) != path) fs::remove_all(path, ignored);
  }
}

std::optional<Place> FileView::find(pid_t thread, const std::string& folder,
                                    const std::string& path, bool follows_last_link) const {
  std::string name = path.starts_with('/') || folder == "/" ? "" : name_of(folder);
  bool redirected = translate(locations_, name) != name;
  std::deque<std::string> rest;
  prepend_components(rest, path);
  for (int links = 0; !rest.empty();) {
    const std::string component = std::move(rest.front());
    rest.pop_front();
    if (component == "..") name = parent_of(name);
    if (component.empty() || component == "." || component == "..") continue;
    name += '/' + component;
    if (name == "/proc/self" || name == "/proc/thread-self") name = cat("/proc/", thread);
    const std::string location = translate(locations_, name);
    redirected = redirected || location != name;
    if (rest.empty() && !follows_last_link) continue;
    std::error_code not_a_link;
    fs::path target = fs::read_symlink(location, not_a_link);
    if (not_a_link) continue;
    if (++links > kMaxSymbolicLinks) return std::nullopt;
    // The links in /proc give real locations.
    if (name.starts_with("/proc/")) target = name_of(target);
    name = target.is_absolute() ? "" : parent_of(name);
    prepend_components(rest, target);
  }
  return Place{thread, name, name.empty() ? "/" : translate(locations_, name), redirected};
}

std::string FileView::name_of(const std::string& location) const {
  return translate(names_, location);
}

int FileView::prepare_to_write(Place& place, bool keeps_contents) {
  const auto status = status_of(place.location);
  if (!status || !S_ISREG(status->st_mode) || !is_protected(place)) return 0;
  if (::access(place.location.c_str(), W_OK) != 0) return errno;
  const std::string copy = unused_location();
  if (const int error = copy_plain_file(place.location, copy, keeps_contents)) {
    if (error == EINTR) return error;
    tell(cat("the trainer opens ", printable(place.name), " for writing, which fails because it ",
             "cannot be copied to ", printable(workspace_), " (", std::strerror(error),
             "); open it read-only, give TMPDIR more room, or use --in-place\n"));
    return error;
  }
  note_detached(place, "opened for writing");
  redirect(place.name, copy);
  place = {place.thread, place.name, copy, true};
  return 0;
}

bool FileView::prepare_to_create(Place& place) {
  if (status_of(place.location)) return false;
  // A folder that only seems to have been renamed must not gain files under its real name.
  const bool is_renamed = place.location != place.name;
  // SQLite would apply a journal that was left behind to the database that has been spared.
  const bool is_journal = locations_.contains(database_of(place.name));
  if ((is_renamed || is_journal) && !is_within(place.location, workspace_) &&
      is_folder_at(parent_of(place.location))) {
    place = {place.thread, place.name, unused_location(), true};
    redirect(place.name, place.location);
  }
  return true;
}

void FileView::note_created(const std::string& location) {
  // A new hard link to a protected file is that file.
  const auto status = status_of(location);
  if (status && (S_ISDIR(status->st_mode) || status->st_nlink == 1)) {
    own_[{status->st_dev, status->st_ino}] = status->st_ctime;
  }
}

std::optional<int> FileView::remove(const Place& place, bool is_folder) {
  // The kernel has the right error for a call of the wrong kind.
  if (!status_of(place.location) || is_folder_at(place.location) != is_folder) return std::nullopt;
  if (!is_protected(place) && entries_below(locations_, place.name).empty()) return std::nullopt;
  if (is_folder && !is_empty(place)) return ENOTEMPTY;
  note_detached(place, "deleted");
  const auto contents = entries_below(diverted_, place.location);
  diverted_.erase(contents.begin(), contents.end());
  redirect(place.name, unused_location());
  return 0;
}

std::optional<int> FileView::rename(const Place& from, const Place& to, unsigned flags) {
  const auto is_ordinary = [this](const Place& place) {
    return place.location == place.name && !is_protected(place) &&
           entries_below(locations_, place.name).empty();
  };
  if (is_ordinary(from) && is_ordinary(to)) return std::nullopt;
  if (!status_of(from.location) || !is_folder_at(translate(locations_, parent_of(to.name)) + '/')) {
    return ENOENT;
  }
  if ((flags & ~unsigned{RENAME_NOREPLACE}) != 0) return EINVAL;
  if (status_of(to.location)) {
    if (flags != 0) return EEXIST;
    if (from.name == to.name) return 0;
    const bool is_folder = is_folder_at(to.location);
    if (is_folder != is_folder_at(from.location)) return is_folder ? EISDIR : ENOTDIR;
    if (is_folder && !is_empty(to)) return ENOTEMPTY;
  }
  if (is_within(to.name, from.name)) return EINVAL;
  note_detached(from, "renamed");
  note_detached(to, "replaced");
  const auto below = entries_below(locations_, from.name);
  const PathMap contents(below.begin(), below.end());
  redirect(from.name, unused_location());
  redirect(to.name, from.location);
  for (const auto& [name, location] : contents) {
    redirect(to.name + name.substr(from.name.size()), location);
  }
  return 0;
}

PathMap FileView::redirected_entries(const std::string& folder_name) const {
  PathMap entries;
  for (const auto& [name, location] : entries_below(locations_, folder_name)) {
    if (parent_of(name) == folder_name) entries[name.substr(folder_name.size() + 1)] = location;
  }
  return entries;
}

std::set<std::string> FileView::successors() const {
  std::map<std::string, std::set<std::string>> stems_by_folder;
  for (const auto& [path, change] : diverted_) {
    if (change == "deleted") stems_by_folder[parent_of(path)].insert(without_digits(path));
  }
  std::set<std::string> found;
  for (const auto& [folder, stems] : stems_by_folder) {
    std::error_code failed;
    for (fs::directory_iterator item(folder + '/', failed), end; !failed && item != end;
         item.increment(failed)) {
      const std::string path = item->path();
      if (stems.contains(without_digits(path)) && is_own(path) && !abandoned_.contains(path)) {
        found.insert(path);
      }
    }
  }
  return found;
}

bool FileView::is_protected(const Place& place) const {
  const std::string& path = place.location;
  // A socket holds no data, and a server must really remove a stale one to bind its name.
  const auto status = status_of(path);
  if (!status || S_ISSOCK(status->st_mode) || is_own(path) || is_within(path, workspace_) ||
      is_within(path, "/proc") || is_within(path, "/sys") || is_bytecode(path)) {
    return false;
  }
  std::ifstream caches(cat(workspace_, "/caches-", ::getpgid(place.thread)));
  for (std::string cache; std::getline(caches, cache, '\0') && !caches.eof();) {
    if (is_within(path, cache)) return false;
  }
  return true;
}

bool FileView::is_own(const std::string& location) const {
  const auto status = status_of(location);
  if (!status) return false;
  // Some file systems hand the number of a new file to an old one later.
  const auto made = own_.find({status->st_dev, status->st_ino});
  return made != own_.end() && made->second <= status->st_ctime;
}

bool FileView::is_empty(const Place& folder) const {
  const PathMap redirected = redirected_entries(folder.name);
  std::error_code failed;
  for (fs::directory_iterator item(folder.location, failed), end; !failed && item != end;
       item.increment(failed)) {
    if (!redirected.contains(item->path().filename())) return false;
  }
  return std::ranges::none_of(
      redirected, [](const auto& entry) { return status_of(entry.second).has_value(); });
}

std::string FileView::unused_location() { return cat(workspace_, "/diverted/", locations_used_++); }

void FileView::redirect(const std::string& name, const std::string& location) {
  const auto contents = entries_below(locations_, name);
  for (const auto& entry : contents) names_.erase(entry.second);
  locations_.erase(contents.begin(), contents.end());
  if (const auto old = locations_.find(name); old != locations_.end()) names_.erase(old->second);
  locations_[name] = location;
  names_[location] = name;
}

void FileView::note_detached(const Place& place, const char* change) {
  if (is_protected(place)) diverted_[place.location] = change;
  if (is_own(place.location)) abandoned_.insert(place.location);
}

}  // namespace preshape::cli
