#pragma once

#include <string>

#include "tools/cli/time/runs.h"

namespace preshape::cli {

/// The figures that `preshape time --json` prints. docs/timing.md names the fields.
Json summary_json(const Comparison& comparison);

/// The same figures as two tables: the settings side by side, and the first step by rank and phase.
std::string summary_text(const Comparison& comparison);

}  // namespace preshape::cli
