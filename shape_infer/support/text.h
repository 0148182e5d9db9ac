#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace preshape {

/// Concatenates strings, integers, and values that have a `str()` method.
template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<typename Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part> && !std::is_same_v<Part, char>) {
      text += std::to_string(part);
    } else if constexpr (requires { part.str(); }) {
      text += part.str();
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    text += cat(first ? std::string_view() : separator, item);
    first = false;
  }
  return text;
}

/// "[4, 2048]", for concrete and symbolic shapes.
template <typename Range>
std::string shape_text(const Range& sizes) {
  return cat('[', join(sizes), ']');
}

std::string_view trim(std::string_view text);

/// The candidate that `word` is most likely a misspelling of; empty if there are no candidates.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

/// Escapes control characters and invalid UTF-8, so that a name cannot steer a terminal.
std::string printable(std::string_view text);

/// A 128-bit hash as 32 hexadecimal digits, the same on every platform.
std::string digest(std::string_view bytes);

}  // namespace preshape
