#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace preshape::cli {

/// A path that a process gave to a system call, after symbolic links have been followed.
struct Place {
  /// The thread that gave it.
  pid_t thread = 0;
  /// The absolute path that the process means, and where that file really is.
  std::string name;
  std::string location;
  /// Whether the kernel must be given `location`, because the original path leads elsewhere.
  bool redirected = false;
};

/// The files as the processes of a rehearsal see them.
///
/// A file is protected unless one of those processes made it, or it lies in a cache. A change to a
/// protected file is diverted: its name is pointed at a copy in `workspace`, at another file, or
/// at a path that does not exist. The file itself is never touched, so there is nothing to restore
/// if this process is killed.
///
/// A process group names its caches in the file `workspace`/caches-<group>, as real paths that
/// each end in a null character.
class FileView {
 public:
  explicit FileView(const std::filesystem::path& workspace);
  /// Removes the new files that are no longer visible, such as a draft that replaced another file.
  ~FileView();
  FileView(const FileView&) = delete;
  FileView& operator=(const FileView&) = delete;

  /// Until something is diverted, a call that only reads needs no attention.
  bool is_unchanged() const { return locations_.empty(); }

  /// `folder` is the real path that a relative `path` starts from. Returns nullopt if symbolic
  /// links form a loop.
  std::optional<Place> find(pid_t thread, const std::string& folder, const std::string& path,
                            bool follows_last_link) const;

  /// The path that the processes know for the real path `location`.
  std::string name_of(const std::string& location) const;

  /// Moves `place` to a copy if its file is protected. Returns 0 or an errno value.
  int prepare_to_write(Place& place, bool keeps_contents);
  /// Returns whether nothing is at `place` yet. Call note_created after the system call if so.
  bool prepare_to_create(Place& place);
  void note_created(const std::string& location);

  /// These return the call's result, 0 or an errno value, or nullopt if the kernel should run it.
  std::optional<int> remove(const Place& place, bool is_folder);
  std::optional<int> rename(const Place& from, const Place& to, unsigned flags);

  /// The entries of a folder that the kernel's listing has wrong, each with its real location.
  std::map<std::string, std::string> redirected_entries(const std::string& folder_name) const;

  /// For each protected path, the last change that was diverted: "deleted", "renamed", "replaced"
  /// or "opened for writing". A deleted folder stands for all that was in it.
  const std::map<std::string, std::string>& diverted() const { return diverted_; }
  /// The new files that stay although they follow one that was deleted, as "step-200" follows
  /// "step-100": their names differ only in digits.
  std::set<std::string> successors() const;

 private:
  bool is_protected(const Place& place) const;
  bool is_own(const std::string& location) const;
  bool is_empty(const Place& folder) const;
  std::string unused_location();
  void redirect(const std::string& name, const std::string& location);
  /// Records that `place` no longer leads to its file.
  void note_detached(const Place& place, const char* change);

  std::string workspace_;
  /// By name, and the reverse. An entry for a folder holds for all that is in it.
  std::map<std::string, std::string> locations_;
  std::map<std::string, std::string> names_;
  /// The files that the rehearsal made, with their times, and the paths that it has since given up.
  std::map<std::pair<dev_t, ino_t>, time_t> own_;
  std::set<std::string> abandoned_;
  std::map<std::string, std::string> diverted_;
  size_t locations_used_ = 0;
};

}  // namespace preshape::cli
