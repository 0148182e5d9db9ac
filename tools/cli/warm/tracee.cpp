#include "tools/cli/warm/tracee.h"

#include <elf.h>
#include <linux/audit.h>
#include <linux/limits.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

namespace preshape::cli {
namespace {

constexpr uint64_t kWord = sizeof(uint64_t);
/// A function may use this much below the stack pointer.
constexpr uint64_t kRedZone = 128;
/// A read that starts and ends in one block of this size cannot run into an unmapped page.
constexpr uint64_t kReadBlock = 512;

#ifdef __x86_64__
constexpr uint32_t kAuditArchitecture = AUDIT_ARCH_X86_64;
auto& argument_in(auto& all, int index) {
  return *std::array{&all.rdi, &all.rsi, &all.rdx, &all.r10, &all.r8, &all.r9}.at(index);
}
auto& result_in(auto& all) { return all.rax; }
uint64_t stack_in(const user_regs_struct& all) { return all.rsp; }
#else
constexpr uint32_t kAuditArchitecture = AUDIT_ARCH_AARCH64;
auto& argument_in(auto& all, int index) { return all.regs[index]; }
auto& result_in(auto& all) { return all.regs[0]; }
uint64_t stack_in(const user_regs_struct& all) { return all.sp; }
#endif

}  // namespace

const uint32_t Tracee::kArchitecture = kAuditArchitecture;

Tracee::Tracee(pid_t thread) : thread_(thread) {
  iovec into{&registers_, sizeof(registers_)};
  ::ptrace(PTRACE_GETREGSET, thread_, NT_PRSTATUS, &into);
}

uint64_t Tracee::argument(int index) const { return argument_in(registers_, index); }

void Tracee::set_argument(int index, uint64_t value) { argument_in(registers_, index) = value; }

int64_t Tracee::result() const { return static_cast<int64_t>(result_in(registers_)); }

void Tracee::set_result(int64_t value) { result_in(registers_) = static_cast<uint64_t>(value); }

void Tracee::commit() {
  iovec from{&registers_, sizeof(registers_)};
  ::ptrace(PTRACE_SETREGSET, thread_, NT_PRSTATUS, &from);
}

std::optional<std::string> Tracee::read(uint64_t address, size_t size) const {
  std::string bytes(size, '\0');
  const iovec into{bytes.data(), size};
  const iovec from{reinterpret_cast<void*>(address), size};  // NOLINT(performance-no-int-to-ptr)
  if (::process_vm_readv(thread_, &into, 1, &from, 1, 0) == std::ssize(bytes)) return bytes;
  // Some containers allow ptrace, and refuse that faster call.
  bytes.clear();
  for (uint64_t at = address / kWord * kWord; at < address + size; at += kWord) {
    errno = 0;
    const long word = ::ptrace(PTRACE_PEEKDATA, thread_, at, 0);
    if (errno != 0) return std::nullopt;
    bytes.append(reinterpret_cast<const char*>(&word), kWord);
  }
  return bytes.substr(address % kWord, size);
}

std::optional<std::string> Tracee::read_path(uint64_t address) const {
  for (std::string path; path.size() < PATH_MAX;) {
    const uint64_t next = address + path.size();
    const std::optional<std::string> block = read(next, kReadBlock - (next % kReadBlock));
    if (!block) break;
    path += *block;
    if (const size_t end = path.find('\0'); end != std::string::npos) return path.substr(0, end);
  }
  return std::nullopt;
}

// Unlike process_vm_writev, this request makes a stack grow.
bool Tracee::write(uint64_t address, const std::string& bytes) const {
  for (size_t offset = 0; offset < bytes.size(); offset += kWord) {
    const size_t count = std::min<size_t>(kWord, bytes.size() - offset);
    long word = count < kWord ? ::ptrace(PTRACE_PEEKDATA, thread_, address + offset, 0) : 0;
    std::memcpy(&word, &bytes[offset], count);
    if (::ptrace(PTRACE_POKEDATA, thread_, address + offset, word) != 0) return false;
  }
  return true;
}

uint64_t Tracee::push(const std::string& text) {
  pushed_bytes_ += (text.size() / kWord + 1) * kWord;
  const uint64_t address = stack_in(registers_) - kRedZone - pushed_bytes_;
  return write(address, text + '\0') ? address : 0;
}

}  // namespace preshape::cli
