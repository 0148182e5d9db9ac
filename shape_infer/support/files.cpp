#include "shape_infer/support/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <system_error>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

Error failure(std::string_view action, const std::filesystem::path& path, int code) {
  return Error(cat("cannot ", action, " ", printable(path.string()), ": ",
                   std::generic_category().message(code)));
}

/// Writes and closes; returns errno, or 0.
int write_all(int file, std::string_view bytes) {
  int code = 0;
  while (!bytes.empty() && code == 0) {
    const ssize_t written = ::write(file, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno != EINTR) {
      code = errno;
    }
  }
  return ::close(file) != 0 && code == 0 ? errno : code;
}

}  // namespace

std::filesystem::path expand_home(std::string_view path) {
  const char* home = std::getenv("HOME");
  if (home == nullptr || !(path == "~" || path.starts_with("~/"))) return path;
  return cat(home, path.substr(1));
}

std::string read_file(const std::filesystem::path& path, size_t limit) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) throw failure("read", path, errno);
  std::string bytes;
  std::array<char, 16384> block{};
  while (const size_t count = std::fread(block.data(), 1, block.size(), file.get())) {
    bytes.append(block.data(), count);
    if (bytes.size() > limit) {
      throw Error(cat(printable(path.string()), " is larger than the limit of ", limit, " bytes"));
    }
  }
  if (std::ferror(file.get()) != 0) throw failure("read", path, errno);
  return bytes;
}

void write_file(const std::filesystem::path& path, std::string_view bytes, unsigned mode) {
  std::error_code ignored;
  // A pipe or a device, such as /dev/stdout, must be written and not replaced.
  const bool direct = std::filesystem::is_other(path, ignored);
  std::random_device random;
  const std::string draft = direct ? path.string() : cat(path.string(), ".", random(), ".tmp");
  const int file =
      ::open(draft.c_str(), O_WRONLY | O_CLOEXEC | (direct ? 0 : O_CREAT | O_EXCL), mode);
  if (file < 0) throw failure("write", path, errno);
  int code = write_all(file, bytes);
  if (code == 0 && !direct && std::rename(draft.c_str(), path.c_str()) != 0) code = errno;
  if (code == 0) return;
  if (!direct) ::unlink(draft.c_str());
  throw failure("write", path, code);
}

}  // namespace preshape
