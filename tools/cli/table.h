#pragma once

#include <string>
#include <vector>

namespace preshape::cli {

/// Rows of equal length.
using Table = std::vector<std::vector<std::string>>;

std::string aligned(const Table& table);
std::string fixed(double value, int decimals);
/// "12.3 MB", in powers of ten.
std::string bytes_text(double bytes);
/// "1.98 s" or "12.3 ms".
std::string duration_text(double seconds);

}  // namespace preshape::cli
