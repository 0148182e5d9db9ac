#include "tools/cli/warm/supervisor.h"

#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"
#include "tools/cli/process.h"

namespace preshape::cli {
namespace {

constexpr std::chrono::milliseconds kServingTime(20);
// NOLINTBEGIN(bugprone-signed-bitwise): the C library declares these flags as signed.
constexpr long kTraceOptions = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL |
                               PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE |
                               PTRACE_O_TRACEEXEC;
// NOLINTEND(bugprone-signed-bitwise)
/// With PTRACE_O_TRACESYSGOOD, this signal marks the end of a system call.
constexpr int kEndOfCall = SIGTRAP | 0x80;

std::string cannot_divert(const char* facility) {
  return cat("cannot protect existing files from the trainer, because this host refuses ", facility,
             " (", std::strerror(errno), "); --in-place rehearses without that protection");
}

/// Runs in the new process, and returns only on failure, with the message.
std::string execute(std::vector<std::string> command,
                    const std::map<std::string, std::string>& variables,
                    const std::filesystem::path& log, bool is_traced) {
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  ::dup2(::open(log.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), STDOUT_FILENO);
  ::dup2(STDOUT_FILENO, STDERR_FILENO);
  if (is_traced && !stop_at_file_calls()) return cannot_divert("seccomp filters");
  std::vector<char*> words(command.size() + 1);
  for (size_t index = 0; index < command.size(); ++index) words[index] = command[index].data();
  ::execvp(words[0], words.data());
  return cat("cannot run ", printable(command[0]), ": ", std::strerror(errno));
}

}  // namespace

Supervisor::Supervisor(FileView* view) {
  if (view != nullptr) calls_.emplace(*view);
  std::signal(SIGCHLD, SIG_DFL);
  ::sigemptyset(&child_signal_);
  ::sigaddset(&child_signal_, SIGCHLD);
  ::sigprocmask(SIG_BLOCK, &child_signal_, nullptr);
}

Supervisor::~Supervisor() {
  while (!running_.empty()) {
    for (const pid_t thread : running_) ::kill(thread, SIGKILL);
    serve();
  }
  ::sigprocmask(SIG_UNBLOCK, &child_signal_, nullptr);
}

pid_t Supervisor::start(const std::vector<std::string>& command,
                        const std::map<std::string, std::string>& variables,
                        const std::filesystem::path& log) {
  // The child waits on this channel until it is traced, and reports there if it cannot start.
  std::array<int, 2> channel{};
  const bool connected = ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel.data()) == 0;
  const pid_t child = connected ? ::fork() : -1;
  if (child < 0) throw Error(cat("cannot start a process: ", std::strerror(errno)));
  std::array<char, 1024> buffer{};
  if (child == 0) {
    ::close(channel[0]);
    ::sigprocmask(SIG_UNBLOCK, &child_signal_, nullptr);
    if (::read(channel[1], buffer.data(), 1) == 1) {
      const std::string failure = execute(command, variables, log, calls_.has_value());
      ::send(channel[1], failure.data(), failure.size(), MSG_NOSIGNAL);
    }
    ::_exit(1);
  }
  ::close(channel[1]);
  ::setpgid(child, child);
  running_.insert(child);
  endings_[child] = std::nullopt;
  std::string failure;
  if (calls_ && ::ptrace(PTRACE_SEIZE, child, 0, kTraceOptions) != 0) {
    failure = cannot_divert("ptrace");
  } else {
    ::send(channel[0], buffer.data(), 1, MSG_NOSIGNAL);
    ssize_t count = 0;
    while ((count = ::recv(channel[0], buffer.data(), buffer.size(), MSG_DONTWAIT)) < 0 &&
           errno == EAGAIN) {
      serve();
    }
    if (count > 0) failure.assign(buffer.data(), count);
  }
  ::close(channel[0]);
  if (!failure.empty()) throw Error(failure);
  return child;
}

void Supervisor::serve() {
  const auto deadline = std::chrono::steady_clock::now() + kServingTime;
  for (std::chrono::nanoseconds left = kServingTime; left.count() > 0;
       left = deadline - std::chrono::steady_clock::now()) {
    int status = 0;
    if (const pid_t thread = ::waitpid(-1, &status, WNOHANG | __WALL); thread > 0) {
      handle(thread, status);
    } else {
      const timespec limit{0, left.count()};
      ::sigtimedwait(&child_signal_, nullptr, &limit);
    }
  }
}

std::optional<std::string> Supervisor::ending(pid_t leader) const { return endings_.at(leader); }

void Supervisor::kill(pid_t leader) {
  if (!ending(leader)) ::kill(-leader, SIGKILL);
  while (!ending(leader)) serve();
}

void Supervisor::handle(pid_t thread, int status) {
  if (!WIFSTOPPED(status) || !calls_) {
    running_.erase(thread);
    if (calls_) calls_->forget(thread);
    if (const auto leader = endings_.find(thread); leader != endings_.end() && !leader->second) {
      leader->second = ending_text(status);
      ::kill(-thread, SIGKILL);
    }
    return;
  }
  const int signal = WSTOPSIG(status);
  const auto event = static_cast<int>(static_cast<unsigned>(status) >> 16U);
  auto resume = PTRACE_CONT;
  long delivered = 0;
  if (event == PTRACE_EVENT_SECCOMP) {
    if (calls_->begin(thread)) resume = PTRACE_SYSCALL;
  } else if (signal == kEndOfCall) {
    calls_->finish(thread);
  } else if (event == PTRACE_EVENT_EXEC) {
    // The thread that called execve has taken the number of its process.
    unsigned long former = 0;
    ::ptrace(PTRACE_GETEVENTMSG, thread, 0, &former);
    running_.erase(static_cast<pid_t>(former));
    calls_->forget(static_cast<pid_t>(former));
  } else if (event == PTRACE_EVENT_STOP && signal != SIGTRAP) {
    resume = PTRACE_LISTEN;  // Job control has stopped it, until SIGCONT.
  } else if (event == 0) {
    delivered = signal;
  }
  running_.insert(thread);
  ::ptrace(resume, thread, 0, delivered);
}

}  // namespace preshape::cli
