#pragma once

#include <string>

#include "tools/cli/time/runs.h"

namespace preshape::cli {

/// The first step of each setting's typical run in the Trace Event format, which Perfetto opens:
/// a process for each setting, and a thread for each rank.
std::string perfetto_trace(const Comparison& comparison);

/// The same as a picture, with all settings on one time axis.
std::string svg_timeline(const Comparison& comparison);

}  // namespace preshape::cli
