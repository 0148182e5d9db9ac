// Forks a child that the trainer does not notice, and cuts it off from all that the two share.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::ops {
namespace {

/// A larger shared mapping is made read-only, so that a write ends the trace.
constexpr size_t kMaxCopiedBytes = size_t{1} << 22U;

void require(bool succeeded, const char* what) {
  if (!succeeded) throw Error(cat("cannot ", what, ": ", std::generic_category().message(errno)));
}

/// The numbers stay in use, so that no later file takes the place of a socket.
void cut_descriptors(int kept) {
  std::vector<int> descriptors;
  for (const auto& item : std::filesystem::directory_iterator("/proc/self/fd")) {
    descriptors.push_back(std::stoi(item.path().filename()));
  }
  const int nothing = ::open("/dev/null", O_RDWR);
  require(nothing >= 0, "open /dev/null");
  for (const int descriptor : descriptors) {
    if (descriptor != kept) ::dup2(nothing, descriptor);
  }
}

void cut_shared_memory() {
  std::ifstream file("/proc/self/maps");
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(std::move(line));
  for (const std::string& line : lines) {
    void* start = nullptr;
    void* end = nullptr;
    char dash = 0;
    std::string permissions;
    std::istringstream(line) >> start >> dash >> end >> permissions;
    if (permissions != "rw-s") continue;
    const auto size = static_cast<size_t>(static_cast<char*>(end) - static_cast<char*>(start));
    const auto names = [&](const char* path) { return line.find(path) != std::string::npos; };
    const bool device = names(" /dev/") && !names(" /dev/shm/") && !names(" /dev/zero");
    if (device || size > kMaxCopiedBytes) {
      ::mprotect(start, size, device ? PROT_NONE : PROT_READ);
      continue;
    }
    const std::string contents(static_cast<char*>(start), size);
    require(::mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                   0) == start,
            "copy shared memory");
    std::memcpy(start, contents.data(), size);
  }
}

/// The system calls that change a file by its name, open a connection, or reach another process.
std::vector<uint32_t> forbidden_calls() {
  return {
      SYS_socket,   SYS_connect, SYS_execve,   SYS_execveat,  SYS_kill,      SYS_unlinkat,
      SYS_mkdirat,  SYS_mknodat, SYS_linkat,   SYS_symlinkat, SYS_renameat2, SYS_renameat,
      SYS_truncate, SYS_fchmod,  SYS_fchmodat, SYS_fchown,    SYS_fchownat,  SYS_utimensat,
      SYS_shmat,    SYS_semop,   SYS_msgsnd,   SYS_flock,
#ifdef SYS_open
      SYS_open,     SYS_creat,   SYS_unlink,   SYS_mkdir,     SYS_rmdir,     SYS_rename,
      SYS_link,     SYS_symlink, SYS_chmod,    SYS_chown,     SYS_mknod,     SYS_fork,
      SYS_vfork,
#endif
  };
}

// This guards against accidents, not against code that means to escape.
void forbid_effects() {
  constexpr uint32_t kDeny = SECCOMP_RET_ERRNO | EPERM;
  constexpr uint32_t kWrites = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;
  std::vector<sock_filter> program;
  const auto add = [&](int code, size_t value, uint8_t if_true = 0, uint8_t if_false = 0) {
    program.push_back(
        {static_cast<uint16_t>(code), if_true, if_false, static_cast<uint32_t>(value)});
  };
  const auto on = [&](uint32_t call, uint32_t verdict) {
    add(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1);
    add(BPF_RET | BPF_K, verdict);
  };
  const auto on_flags = [&](uint32_t call, size_t argument, uint32_t flags, uint32_t if_set,
                            uint32_t if_clear) {
    add(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4);
    add(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args) + argument * sizeof(uint64_t));
    add(BPF_JMP | BPF_JSET | BPF_K, flags, 0, 1);
    add(BPF_RET | BPF_K, if_set);
    add(BPF_RET | BPF_K, if_clear);
  };
  add(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr));
  for (const uint32_t call : forbidden_calls()) on(call, kDeny);
#ifdef SYS_clone3
  on(SYS_clone3, SECCOMP_RET_ERRNO | ENOSYS);  // The C library then calls clone.
#endif
  on_flags(SYS_clone, 0, CLONE_THREAD, SECCOMP_RET_ALLOW, kDeny);
  on_flags(SYS_openat, 2, kWrites, kDeny, SECCOMP_RET_ALLOW);
  add(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  const sock_fprog filter{static_cast<uint16_t>(program.size()), program.data()};
  require(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
              ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0,
          "filter system calls");
}

/// Every signal is blocked on entry, and only the alarm is let through.
void isolate(pid_t parent, int kept, int seconds, bool background) {
  require(::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "end with the trainer");
  if (::getppid() != parent) ::_exit(1);
  ::setpgid(0, 0);
  // If memory runs out, the kernel should end this process and not the trainer.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  // This comes before the priority drops, since the trainer cannot close what the child holds.
  cut_descriptors(kept);
  const sched_param idle{};
  if (background) ::sched_setscheduler(0, SCHED_IDLE, &idle);
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  sigset_t alarm;
  ::sigemptyset(&alarm);
  ::sigaddset(&alarm, SIGALRM);
  ::sigprocmask(SIG_UNBLOCK, &alarm, nullptr);
  ::alarm(static_cast<unsigned>(seconds));
  const rlimit no_core{0, 0};
  ::setrlimit(RLIMIT_CORE, &no_core);
  cut_shared_memory();
  forbid_effects();
}

}  // namespace

/// Returns the child's pid, or 0 in the child, or -errno. The child keeps only the descriptor
/// `kept`, to which it writes the reason if it cannot be isolated. It may live for `seconds`.
///
/// fork() would run every library's at-fork handler in the trainer, so this makes the system call
/// itself. It asks for no SIGCHLD, so only a wait with __WCLONE sees the child or frees its pid.
/// A lock that another thread holds, even one of malloc's, stays held in the child.
///
/// It is no operator, because the caller must hold the GIL until the child has run `after_fork`.
extern "C" [[gnu::visibility("default")]] int preshape_fork(int kept, int seconds, bool background,
                                                            void (*after_fork)()) {
  const pid_t parent = ::getpid();
  // The kernel updates the C library's record of the thread's id, as it does for fork().
  pid_t* thread_id = nullptr;
  const long flags = ::prctl(PR_GET_TID_ADDRESS, &thread_id) == 0 ? CLONE_CHILD_SETTID : 0;
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  // x86-64 takes the address as the fourth argument, and Arm as the fifth.
  if (const long pid = ::syscall(SYS_clone, flags, nullptr, nullptr, thread_id, thread_id)) {
    const int result = pid < 0 ? -errno : static_cast<int>(pid);
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return result;
  }
  try {
    isolate(parent, kept, seconds, background);
  } catch (const std::exception& error) {
    [[maybe_unused]] const ssize_t written = ::write(kept, error.what(), std::strlen(error.what()));
    ::_exit(1);
  }
  after_fork();
  return 0;
}

}  // namespace preshape::ops
