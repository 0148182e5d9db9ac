#pragma once

#include <algorithm>
#include <cstdint>

namespace preshape::pp {

enum class Schedule { kGPipe, k1F1B };

/// How many microbatches `stage` runs forward before its first backward. From then on it alternates
/// a backward with a forward, so this number is all that tells the schedules apart.
constexpr int64_t in_flight(Schedule schedule, int64_t stage, int64_t stages,
                            int64_t microbatches) {
  return schedule == Schedule::kGPipe ? microbatches : std::min(microbatches, stages - stage);
}

}  // namespace preshape::pp
