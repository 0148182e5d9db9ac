#pragma once

#include "pp/estimate/block_costs.h"
#include "tools/cli/estimate/reader.h"

namespace preshape::cli {

/// Why blocks cannot be moved between the stages; else empty.
std::string cut_obstacle(const MeasuredJob& job);

/// The cut as each trainer takes it: {"split", "torchtitan", "nemo_automodel", "megatron"}.
Json cut_settings(const std::vector<StageModules>& stages, const estimate::Cut& cut);

}  // namespace preshape::cli
