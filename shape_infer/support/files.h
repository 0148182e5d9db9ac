#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace preshape {

/// Replaces a leading `~` by the home folder, as a shell would have done.
std::filesystem::path expand_home(std::string_view path);

/// The whole file. Throws Error, naming it, if it cannot be read or is larger than `limit` bytes.
std::string read_file(const std::filesystem::path& path, size_t limit);

/// Publishes `bytes` by rename, so that readers see the old file or the whole new one. A failure
/// throws Error and leaves nothing behind. `mode` is narrowed by the umask.
void write_file(const std::filesystem::path& path, std::string_view bytes, unsigned mode = 0666);

}  // namespace preshape
