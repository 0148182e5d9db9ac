#include "tools/cli/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <thread>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"
#include "tools/cli/command.h"

namespace preshape::cli {
namespace {

constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP};
constexpr std::chrono::milliseconds kPoll(20);
/// torchrun gives its workers 30 s, and only it can reach them: they have sessions of their own.
constexpr std::chrono::seconds kGrace(35);

volatile std::sig_atomic_t received = 0;

void note_signal(int signal) { received = signal; }

std::vector<char*> pointers(std::vector<std::string>& words) {
  std::vector<char*> list;
  list.reserve(words.size() + 1);
  for (std::string& word : words) list.push_back(word.data());
  list.push_back(nullptr);
  return list;
}

pid_t spawn(std::vector<std::string> command, const std::map<std::string, std::string>& variables,
            const std::filesystem::path& log) {
  std::vector<std::string> environment;
  for (char** item = environ; *item != nullptr; ++item) {
    const std::string text = *item;
    if (!variables.contains(text.substr(0, text.find('=')))) environment.push_back(text);
  }
  for (const auto& [name, value] : variables) environment.push_back(cat(name, '=', value));

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  const int code = posix_spawnp(&child, command[0].c_str(), &files, &attributes,
                                pointers(command).data(), pointers(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (code != 0) throw Error(cat("cannot run ", printable(command[0]), ": ", std::strerror(code)));
  return child;
}

void end_group(pid_t leader) {
  ::kill(-leader, SIGTERM);
  const auto deadline = std::chrono::steady_clock::now() + kGrace;
  // Under a shell script the leader ends at once, while the launcher below it is still at work.
  while (std::chrono::steady_clock::now() < deadline) {
    while (::waitpid(-leader, nullptr, WNOHANG) > 0) continue;
    if (::kill(-leader, 0) != 0) return;
    std::this_thread::sleep_for(kPoll);
  }
  ::kill(-leader, SIGKILL);
  ::waitpid(leader, nullptr, 0);
}

/// This process adopts the orphans of its commands, so these are all that it has started.
void end_children() {
  for (bool found = true; std::exchange(found, false);) {
    for (const auto& process : std::filesystem::directory_iterator("/proc")) {
      std::string line;
      std::getline(std::ifstream(process.path() / "stat"), line);
      const size_t name_end = line.rfind(')');
      if (name_end == std::string::npos ||
          std::strtol(&line[name_end] + 3, nullptr, 10) != ::getpid())
        continue;
      const pid_t child = std::stoi(line);
      ::kill(child, SIGKILL);
      found = ::waitpid(child, nullptr, 0) == child;
    }
  }
}

}  // namespace

Workspace::Workspace() {
  std::string name = std::filesystem::temp_directory_path() / "preshape-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) {
    throw Error(cat("cannot make ", printable(name), ": ", std::strerror(errno)));
  }
  path_ = std::filesystem::absolute(name);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  for (const int signal : kSignals) {
    // nohup ignores SIGHUP, and that must hold.
    if (std::signal(signal, note_signal) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

Workspace::~Workspace() {
  end_children();
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
  for (const int signal : kSignals) {
    if (std::signal(signal, SIG_DFL) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

std::string run_process(const std::vector<std::string>& command,
                        const std::map<std::string, std::string>& variables,
                        const std::filesystem::path& log) {
  const pid_t child = spawn(command, variables, log);
  int status = 0;
  while (::waitpid(child, &status, WNOHANG) == 0) {
    if (received != 0) {
      end_group(child);
      break;
    }
    std::this_thread::sleep_for(kPoll);
  }
  throw_if_interrupted();
  return ending_text(status);
}

std::string ending_text(int status) {
  if (WIFSIGNALED(status)) return cat("was ended by signal ", WTERMSIG(status));
  return WEXITSTATUS(status) == 0 ? "" : cat("exited with status ", WEXITSTATUS(status));
}

bool is_interrupted() { return received != 0; }

void throw_if_interrupted() {
  if (received != 0) throw Interrupted(received);
}

void show_log(const std::filesystem::path& log, size_t lines) {
  std::ifstream file(log);
  std::deque<std::string> last;
  for (std::string line; std::getline(file, line);) {
    last.push_back(std::move(line));
    if (last.size() > lines) last.pop_front();
  }
  for (const std::string& line : last) tell(cat("  | ", printable(line), '\n'));
}

}  // namespace preshape::cli
