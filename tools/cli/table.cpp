#include "tools/cli/table.h"

#include <algorithm>
#include <array>
#include <cstdio>

namespace preshape::cli {

std::string aligned(const Table& table) {
  std::vector<size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : table) {
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      text += row[i] + std::string(widths[i] + 2 - row[i].size(), ' ');
    }
    text += row.back() + '\n';
  }
  return text;
}

std::string fixed(double value, int decimals) {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "%.*f", decimals, value);
  return text.data();
}

std::string bytes_text(double bytes) {
  if (bytes < 1e6) return bytes < 1e3 ? fixed(bytes, 0) + " B" : fixed(bytes / 1e3, 1) + " kB";
  return bytes < 1e9 ? fixed(bytes / 1e6, 1) + " MB" : fixed(bytes / 1e9, 2) + " GB";
}

std::string duration_text(double seconds) {
  if (seconds >= 1) return fixed(seconds, seconds < 100 ? 2 : 0) + " s";
  return fixed(seconds * 1e3, seconds < 0.1 ? 1 : 0) + " ms";
}

}  // namespace preshape::cli
