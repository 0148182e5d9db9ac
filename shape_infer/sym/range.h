#pragma once

#include <cstdint>
#include <optional>

namespace preshape {

/// Inclusive bounds; an absent one is infinite.
struct Range {
  std::optional<int64_t> min;
  std::optional<int64_t> max;
};

}  // namespace preshape
