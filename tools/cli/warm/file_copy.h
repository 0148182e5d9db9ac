#pragma once

#include <string>

namespace preshape::cli {

/// Makes the new file `to` with the mode of the plain file `from`. With `keeps_contents` it also
/// gets its contents and times, and its holes take no room. Returns 0, or an errno value and
/// leaves nothing behind. A signal that is to end the command gives EINTR.
int copy_plain_file(const std::string& from, const std::string& to, bool keeps_contents);

}  // namespace preshape::cli
