#pragma once

#include <sys/types.h>
#include <sys/user.h>

#include <cstdint>
#include <optional>
#include <string>

namespace preshape::cli {

/// A thread that ptrace has stopped in a system call: its registers and its memory. If the thread
/// has been killed meanwhile, reads fail and writes do nothing.
class Tracee {
 public:
  /// seccomp's number for this machine's system calls.
  static const uint32_t kArchitecture;

  explicit Tracee(pid_t thread);

  pid_t thread() const { return thread_; }
  uint64_t argument(int index) const;
  void set_argument(int index, uint64_t value);
  /// Only at the end of the call. A failure is a negative errno value.
  int64_t result() const;
  void set_result(int64_t value);
  /// Gives the thread the registers that were set.
  void commit();

  std::optional<std::string> read_path(uint64_t address) const;
  std::optional<std::string> read(uint64_t address, size_t size) const;
  bool write(uint64_t address, const std::string& bytes) const;
  /// Copies `text` and a null character to the unused part of the stack, and returns the address,
  /// or 0 on failure.
  uint64_t push(const std::string& text);

 private:
  pid_t thread_;
  user_regs_struct registers_{};
  uint64_t pushed_bytes_ = 0;
};

}  // namespace preshape::cli
