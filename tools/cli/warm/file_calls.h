#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tools/cli/warm/file_view.h"
#include "tools/cli/warm/tracee.h"

namespace preshape::cli {

/// Makes the calling process and all its descendants stop for their tracer at each system call
/// that names a file. With no tracer those calls fail. Returns false, with errno set, on failure.
bool stop_at_file_calls();

/// Applies a FileView to the system calls at which stop_at_file_calls makes threads stop.
class FileCalls {
 public:
  explicit FileCalls(FileView& view) : view_(view) {}

  /// For a thread in a seccomp stop. Returns whether `finish` must be called when the call ends.
  bool begin(pid_t thread);
  void finish(pid_t thread);
  /// The thread has ended, or runs another program now.
  void forget(pid_t thread);

 private:
  /// What is left to do when a call ends.
  struct Pending {
    /// The arguments that were replaced, by index.
    std::map<int, uint64_t> arguments;
    /// 0 or an errno value, if the call was answered here.
    std::optional<int> answer;
    /// Where the call may create a file.
    std::string creates;
    /// Where a listing or getcwd puts its result.
    uint64_t buffer = 0;
    uint64_t capacity = 0;
    /// For a listing: the folder's descriptor, and the entries to correct.
    int descriptor = -1;
    std::map<std::string, std::string> entries;
    /// For getcwd: the result to give in place of the kernel's.
    std::string working_folder;
  };

  Pending decide(size_t call_index, Tracee& tracee);
  Pending decide_for_socket(Tracee& tracee) const;
  int64_t correct_listing(const Tracee& tracee, const Pending& pending);

  FileView& view_;
  std::map<pid_t, Pending> pending_;
  /// By thread and descriptor, the last name that was added to a listing that is under way.
  std::map<std::pair<pid_t, int>, std::string> last_added_;
};

}  // namespace preshape::cli
