#pragma once

#include <sys/types.h>

#include <csignal>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tools/cli/warm/file_calls.h"

namespace preshape::cli {

/// Runs commands in the background, and shows them and all that they start a FileView.
///
/// It traces them with ptrace, which reaches every language and library, and shell scripts too.
/// They make progress only while `serve` runs, and the kernel kills them if this process dies.
/// It reaps every child of this process, so nothing else may start one while it lives.
class Supervisor {
 public:
  /// With a null `view`, the commands are not traced and change files as usual.
  explicit Supervisor(FileView* view);
  /// Kills what is still running.
  ~Supervisor();
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  /// Starts `command` in a new process group, with `variables` added to the environment and both
  /// outputs in the file `log`, and returns the group's leader. Throws Error if it cannot.
  pid_t start(const std::vector<std::string>& command,
              const std::map<std::string, std::string>& variables,
              const std::filesystem::path& log);
  /// Lets the commands run for a moment.
  void serve();
  /// What run_process would return for the command, or nullopt while it runs.
  std::optional<std::string> ending(pid_t leader) const;
  /// Kills the command's group. There is no SIGTERM first, on which a trainer might save its state.
  void kill(pid_t leader);

 private:
  void handle(pid_t thread, int status);

  std::optional<FileCalls> calls_;
  sigset_t child_signal_{};
  /// The leaders and the traced threads that have not ended.
  std::set<pid_t> running_;
  std::map<pid_t, std::optional<std::string>> endings_;
};

}  // namespace preshape::cli
