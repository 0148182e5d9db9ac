#include "tools/cli/warm/file_calls.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <fstream>

#include "shape_infer/support/text.h"

namespace preshape::cli {
namespace {

enum class Effect : uint8_t {
  kUses,      // Leaves the contents and the name alone, and follows a symbolic link.
  kUsesLink,  // The same, of a symbolic link itself.
  kExecutes,
  kLists,
  kGivesWorkingFolder,
  kNamesSocket,
  kOpens,  // This one and those after it may change a file.
  kEmpties,
  kTruncates,
  kCreates,
  kLinks,
  kRemoves,
  kRemovesFolder,
  kRenames,
};

constexpr int kAbsent = -1;
/// Flags of open: any one of the first may change a file, and the second together need a new one.
constexpr unsigned kWrites = unsigned{O_ACCMODE} | unsigned{O_TRUNC};
constexpr unsigned kOnlyNew = unsigned{O_CREAT} | unsigned{O_EXCL};

/// The positions of a path and of the descriptor that it is relative to.
struct PathArgument {
  int folder;
  int path;
};

struct FileCall {
  uint32_t number;
  Effect effect;
  std::vector<PathArgument> paths;
  int flags = kAbsent;
};

// Older C libraries have no names for these. The numbers are the same on every architecture.
constexpr uint32_t kIoUringSetup = 425;
constexpr uint32_t kOpenat2 = 437;
constexpr uint32_t kFaccessat2 = 439;
constexpr uint32_t kFchmodat2 = 452;

const std::vector<FileCall>& file_calls() {
  using enum Effect;
  constexpr PathArgument kFirst{kAbsent, 0};
  constexpr PathArgument kRelative{0, 1};
  static const std::vector<FileCall> calls = {
      {SYS_openat, kOpens, {kRelative}, 2},
      {SYS_newfstatat, kUses, {kRelative}, 3},
      {SYS_statx, kUses, {kRelative}, 2},
      {SYS_getdents64, kLists, {}},
      {SYS_getcwd, kGivesWorkingFolder, {}},
      {SYS_bind, kNamesSocket, {}},
      {SYS_connect, kNamesSocket, {}},
      {SYS_faccessat, kUses, {kRelative}},
      {kFaccessat2, kUses, {kRelative}, 3},
      {SYS_readlinkat, kUsesLink, {kRelative}},
      {SYS_fchmodat, kUses, {kRelative}},
      {kFchmodat2, kUses, {kRelative}, 3},
      {SYS_fchownat, kUses, {kRelative}, 4},
      {SYS_utimensat, kUses, {kRelative}, 3},
      {SYS_chdir, kUses, {kFirst}},
      {SYS_execve, kExecutes, {kFirst}},
      {SYS_inotify_add_watch, kUses, {{kAbsent, 1}}},
      {SYS_statfs, kUses, {kFirst}},
      {SYS_getxattr, kUses, {kFirst}},
      {SYS_setxattr, kUses, {kFirst}},
      {SYS_listxattr, kUses, {kFirst}},
      {SYS_lgetxattr, kUsesLink, {kFirst}},
      {SYS_lsetxattr, kUsesLink, {kFirst}},
      {SYS_llistxattr, kUsesLink, {kFirst}},
      {SYS_truncate, kTruncates, {kFirst}},
      {SYS_mkdirat, kCreates, {kRelative}},
      {SYS_mknodat, kCreates, {kRelative}},
      {SYS_symlinkat, kCreates, {{1, 2}}},
      {SYS_linkat, kLinks, {kRelative, {2, 3}}, 4},
      {SYS_unlinkat, kRemoves, {kRelative}, 2},
      {SYS_renameat, kRenames, {kRelative, {2, 3}}},
      {SYS_renameat2, kRenames, {kRelative, {2, 3}}, 4},
#ifdef SYS_open
      {SYS_open, kOpens, {kFirst}, 1},
      {SYS_creat, kEmpties, {kFirst}},
      {SYS_stat, kUses, {kFirst}},
      {SYS_lstat, kUsesLink, {kFirst}},
      {SYS_access, kUses, {kFirst}},
      {SYS_readlink, kUsesLink, {kFirst}},
      {SYS_chmod, kUses, {kFirst}},
      {SYS_chown, kUses, {kFirst}},
      {SYS_lchown, kUsesLink, {kFirst}},
      {SYS_mkdir, kCreates, {kFirst}},
      {SYS_mknod, kCreates, {kFirst}},
      {SYS_symlink, kCreates, {{kAbsent, 1}}},
      {SYS_link, kLinks, {kFirst, {kAbsent, 1}}},
      {SYS_unlink, kRemoves, {kFirst}},
      {SYS_rmdir, kRemovesFolder, {kFirst}},
      {SYS_rename, kRenames, {kFirst, {kAbsent, 1}}},
#endif
  };
  return calls;
}

bool only_reads(Effect effect) { return effect < Effect::kOpens; }

bool follows_last_link(Effect effect, unsigned flags, bool is_first_path) {
  switch (effect) {
    case Effect::kUses:
    case Effect::kExecutes:
      return (flags & AT_SYMLINK_NOFOLLOW) == 0;
    case Effect::kOpens:
      return (flags & O_NOFOLLOW) == 0 && (flags & kOnlyNew) != kOnlyNew;
    case Effect::kLinks:
      return is_first_path && (flags & AT_SYMLINK_FOLLOW) != 0;
    default:
      return effect == Effect::kEmpties || effect == Effect::kTruncates;
  }
}

/// The real path of a thread's open file, or of its working folder. It is empty on failure.
std::string path_of(pid_t thread, int descriptor) {
  const std::string link = descriptor == AT_FDCWD ? "cwd" : cat("fd/", descriptor);
  std::error_code ignored;
  return std::filesystem::read_symlink(cat("/proc/", thread, '/', link), ignored);
}

/// 0 if this process can tell what is at `path`, and else an errno value.
int obstacle_at(const std::string& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 || errno == ENOENT || errno == ENOTDIR ? 0 : errno;
}

/// The "#!" line of an executable script, or the empty string.
std::string interpreter_of(const std::string& path) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(path, absent) || ::access(path.c_str(), X_OK) != 0)
    return "";
  std::array<char, 256> line{};
  std::ifstream(path).getline(line.data(), line.size());
  return std::string_view(line.data()).starts_with("#!") ? line.data() : "";
}

/// The kernel reads only the first line of a script, and gives its path to the interpreter. So it
/// gets the name that the process knows, if the file that really has that name begins alike.
const std::string& path_to_execute(const Place& place) {
  const std::string interpreter = interpreter_of(place.location);
  return !interpreter.empty() && interpreter == interpreter_of(place.name) ? place.name
                                                                           : place.location;
}

constexpr size_t kNameOffset = offsetof(dirent64, d_name);

std::string listing_record(const std::string& name, const struct stat& status) {
  dirent64 header{};
  header.d_ino = status.st_ino;
  header.d_reclen = static_cast<uint16_t>((kNameOffset + name.size()) / 8 * 8 + 8);
  header.d_type = IFTODT(status.st_mode);
  std::string record = std::string(reinterpret_cast<const char*>(&header), kNameOffset) + name;
  record.resize(header.d_reclen);
  return record;
}

}  // namespace

bool stop_at_file_calls() {
  constexpr uint32_t kUnsupported = SECCOMP_RET_ERRNO | ENOSYS;
  std::vector<sock_filter> program = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, Tracee::kArchitecture, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, kUnsupported),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  const auto on = [&](uint32_t number, uint32_t verdict) {
    program.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1));
    program.push_back(BPF_STMT(BPF_RET | BPF_K, verdict));
  };
  for (uint32_t index = 0; const FileCall& call : file_calls()) {
    on(call.number, SECCOMP_RET_TRACE | index++);
  }
  // These would bypass the view. Programs do without them, as they must on older kernels.
  for (const uint32_t number : {kIoUringSetup, kOpenat2}) on(number, kUnsupported);
  program.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog filter{static_cast<uint16_t>(program.size()), program.data()};
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

bool FileCalls::begin(pid_t thread) {
  unsigned long index = file_calls().size();
  ::ptrace(PTRACE_GETEVENTMSG, thread, 0, &index);
  if (index >= file_calls().size()) return false;
  if (view_.is_unchanged() && only_reads(file_calls()[index].effect)) return false;
  Tracee tracee(thread);
  Pending pending = decide(index, tracee);
  if (pending.answer) {
    // With a null path the kernel does nothing, and `finish` replaces its error.
    const int path = file_calls()[index].paths.front().path;
    pending.arguments.emplace(path, tracee.argument(path));
    tracee.set_argument(path, 0);
  }
  if (pending.arguments.empty() && pending.creates.empty() && pending.entries.empty() &&
      pending.working_folder.empty()) {
    return false;
  }
  tracee.commit();
  pending_[thread] = std::move(pending);
  return true;
}

FileCalls::Pending FileCalls::decide(size_t call_index, Tracee& tracee) {
  const FileCall& call = file_calls()[call_index];
  const pid_t thread = tracee.thread();
  const auto integer = [&](int index) { return static_cast<int>(tracee.argument(index)); };
  unsigned flags = call.flags == kAbsent ? 0 : integer(call.flags);
  const bool reads = only_reads(call.effect) ||
                     (call.effect == Effect::kOpens && (flags & (kWrites | O_CREAT)) == 0);
  if (reads && view_.is_unchanged()) return {};
  if (call.effect == Effect::kLists) {
    const std::optional<Place> folder = view_.find(thread, path_of(thread, integer(0)), ".", true);
    if (!folder) return {};
    return {.buffer = tracee.argument(1),
            .capacity = static_cast<uint32_t>(integer(2)),
            .descriptor = integer(0),
            .entries = view_.redirected_entries(folder->name)};
  }
  if (call.effect == Effect::kGivesWorkingFolder) {
    const std::string location = path_of(thread, AT_FDCWD);
    const std::string name = view_.name_of(location);
    if (name == location) return {};
    return {.buffer = tracee.argument(0), .capacity = tracee.argument(1), .working_folder = name};
  }
  if (call.effect == Effect::kNamesSocket) return decide_for_socket(tracee);

  std::vector<Place> places;
  for (const PathArgument& argument : call.paths) {
    const std::optional<std::string> path = tracee.read_path(tracee.argument(argument.path));
    // A change that cannot be examined must not run.
    if (!path) return reads ? Pending{} : Pending{.answer = EFAULT};
    if (path->empty()) return {};
    const int descriptor = argument.folder == kAbsent ? AT_FDCWD : integer(argument.folder);
    const std::string folder = path->starts_with('/') ? "/" : path_of(thread, descriptor);
    if (!folder.starts_with('/')) return reads ? Pending{} : Pending{.answer = EBADF};
    const std::optional<Place> found =
        view_.find(thread, folder, *path, follows_last_link(call.effect, flags, places.empty()));
    if (!found) return {.answer = ELOOP};
    // The process may reach a file by a relative path that this one cannot by the whole path.
    if (const int error = reads ? 0 : obstacle_at(found->location)) return {.answer = error};
    places.push_back(*found);
  }

  Pending pending;
  Place& place = places.back();
  const auto create = [&] {
    if (view_.prepare_to_create(place)) pending.creates = place.location;
  };
  const auto write = [&](bool keeps_contents) {
    if (const int error = view_.prepare_to_write(place, keeps_contents)) pending.answer = error;
  };
  switch (call.effect) {
    case Effect::kEmpties:
      flags = O_WRONLY | O_CREAT | O_TRUNC;
      [[fallthrough]];
    case Effect::kOpens:
      if ((flags & O_CREAT) != 0) create();
      if ((flags & kWrites) != 0 && (flags & kOnlyNew) != kOnlyNew) write((flags & O_TRUNC) == 0);
      break;
    case Effect::kTruncates:
      write(tracee.argument(1) != 0);
      break;
    case Effect::kCreates:
    case Effect::kLinks:
      create();
      break;
    case Effect::kRemoves:
    case Effect::kRemovesFolder:
      pending.answer =
          view_.remove(place, call.effect == Effect::kRemovesFolder || (flags & AT_REMOVEDIR) != 0);
      break;
    case Effect::kRenames:
      pending.answer = view_.rename(places.front(), place, flags);
      break;
    default:
      break;
  }
  for (size_t index = 0; index < places.size() && !pending.answer; ++index) {
    if (!places[index].redirected) continue;
    const int path = call.paths[index].path;
    pending.arguments[path] = tracee.argument(path);
    const bool executes = call.effect == Effect::kExecutes;
    tracee.set_argument(path,
                        tracee.push(executes ? path_to_execute(place) : places[index].location));
  }
  return pending;
}

/// bind and connect take an address and its size. That of a Unix socket holds a path.
FileCalls::Pending FileCalls::decide_for_socket(Tracee& tracee) const {
  constexpr size_t kPathOffset = offsetof(sockaddr_un, sun_path);
  const size_t size = static_cast<socklen_t>(tracee.argument(2));
  if (size <= kPathOffset || size > sizeof(sockaddr_un)) return {};
  std::optional<std::string> address = tracee.read(tracee.argument(1), size);
  if (!address) return {};
  sa_family_t family = 0;
  std::memcpy(&family, address->data(), sizeof(family));
  const std::string path = address->c_str() + kPathOffset;
  if (family != AF_UNIX || path.empty()) return {};
  const pid_t thread = tracee.thread();
  const std::optional<Place> place = view_.find(thread, path_of(thread, AT_FDCWD), path, true);
  if (!place || !place->redirected) return {};
  Pending pending{.arguments = {{1, tracee.argument(1)}, {2, tracee.argument(2)}}};
  address->replace(kPathOffset, std::string::npos, place->location);
  tracee.set_argument(1, tracee.push(*address));
  tracee.set_argument(2, address->size());
  return pending;
}

void FileCalls::finish(pid_t thread) {
  const auto node = pending_.extract(thread);
  if (node.empty()) return;
  const Pending& pending = node.mapped();
  Tracee tracee(thread);
  int64_t result = pending.answer ? -*pending.answer : tracee.result();
  if (result >= 0 && !pending.creates.empty()) view_.note_created(pending.creates);
  if (result >= 0 && !pending.entries.empty()) result = correct_listing(tracee, pending);
  if (result >= 0 && !pending.working_folder.empty()) {
    const std::string path = pending.working_folder + '\0';
    const bool fits = path.size() <= pending.capacity && tracee.write(pending.buffer, path);
    result = fits ? std::ssize(path) : -ERANGE;
  }
  // The caller may count on its argument registers being as it left them.
  for (const auto& [index, value] : pending.arguments) tracee.set_argument(index, value);
  tracee.set_result(result);
  tracee.commit();
}

void FileCalls::forget(pid_t thread) { pending_.erase(thread); }

/// The redirected entries are hidden in the kernel's batches, and those that exist follow them.
int64_t FileCalls::correct_listing(const Tracee& tracee, const Pending& pending) {
  const std::pair listing(tracee.thread(), pending.descriptor);
  std::string batch = tracee.read(pending.buffer, tracee.result()).value_or("");
  if (tracee.result() > 0) {
    last_added_.erase(listing);
    uint16_t length = 0;
    for (size_t start = 0; start < batch.size(); start += length) {
      std::memcpy(&length, &batch[start + offsetof(dirent64, d_reclen)], sizeof(length));
      char* const name = &batch[start + kNameOffset];
      // Readers skip ".", whereas a batch with no entry left would end the listing.
      if (pending.entries.contains(name)) std::memcpy(name, ".", 2);
    }
  } else {
    std::string& last = last_added_[listing];
    for (const auto& [name, location] : pending.entries) {
      struct stat status{};
      if (name <= last || ::lstat(location.c_str(), &status) != 0) continue;
      const std::string record = listing_record(name, status);
      if (batch.size() + record.size() > pending.capacity) break;
      batch += record;
      last = name;
    }
    if (batch.empty()) last_added_.erase(listing);
  }
  return tracee.write(pending.buffer, batch) ? std::ssize(batch) : -EFAULT;
}

}  // namespace preshape::cli
