#include "tools/cli/warm/file_copy.h"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "tools/cli/process.h"

namespace preshape::cli {
namespace {

constexpr off_t kCopiedAtOnce = 64'000'000;
/// The unit of stat's st_blocks.
constexpr size_t kBlockBytes = 512;

int copy_contents(int source, int target, const struct stat& status) {
  // A copy that cannot fit must not fill the disk first.
  struct statvfs room{};
  if (::fstatvfs(target, &room) == 0 && room.f_blocks != 0 &&
      room.f_bavail * room.f_frsize < status.st_blocks * kBlockBytes) {
    return ENOSPC;
  }
  if (::ftruncate(target, status.st_size) != 0) return errno;
  for (off_t at = 0; (at = ::lseek(source, at, SEEK_DATA)) >= 0;) {
    if (is_interrupted()) return EINTR;
    const off_t length = std::min(::lseek(source, at, SEEK_HOLE) - at, kCopiedAtOnce);
    ::lseek(target, at, SEEK_SET);
    const ssize_t count = ::sendfile(target, source, &at, length);
    if (count <= 0) return count < 0 ? errno : EIO;
  }
  if (errno != ENXIO) return errno;  // ENXIO says that no data follows.
  const std::array times = {status.st_atim, status.st_mtim};
  ::futimens(target, times.data());
  return 0;
}

}  // namespace

int copy_plain_file(const std::string& from, const std::string& to, bool keeps_contents) {
  struct stat status{};
  if (::stat(from.c_str(), &status) != 0) return errno;
  const int target = ::open(to.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (target < 0) return errno;
  ::fchmod(target, status.st_mode | S_IRUSR | S_IWUSR);
  int error = 0;
  if (keeps_contents) {
    const int source = ::open(from.c_str(), O_RDONLY | O_CLOEXEC);
    error = source < 0 ? errno : copy_contents(source, target, status);
    if (source >= 0) ::close(source);
  }
  ::close(target);
  if (error != 0) ::unlink(to.c_str());
  return error;
}

}  // namespace preshape::cli
