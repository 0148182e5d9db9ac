#pragma once

#include <exception>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace preshape::cli {

/// A private folder that is removed with its contents. While it lives, SIGINT, SIGTERM and SIGHUP
/// do not end this process, but make run_process and throw_if_interrupted throw Interrupted.
/// Its destructor kills any process that a command has left behind.
class Workspace {
 public:
  Workspace();
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

struct Interrupted : std::exception {
  explicit Interrupted(int signal) : signal(signal) {}
  int signal;
};

/// Runs `command` with `variables` added to the environment and both outputs in the file `log`.
/// Returns "" on success, else how it ended. Throws Error if it cannot start. When interrupted, it
/// ends the command's process group before it throws.
std::string run_process(const std::vector<std::string>& command,
                        const std::map<std::string, std::string>& variables,
                        const std::filesystem::path& log);

/// What run_process returns for a status that waitpid gave.
std::string ending_text(int status);
bool is_interrupted();
void throw_if_interrupted();
/// Shows the end of a command's output.
void show_log(const std::filesystem::path& log, size_t lines);

}  // namespace preshape::cli
