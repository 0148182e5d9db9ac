#pragma once

#include <string>

#include "tools/cli/time/runs.h"

namespace preshape::cli {

/// The figures that `preshape time --json` prints. docs/timing.md names the fields.
std::string summary_json(const Comparison& comparison, const std::vector<std::string>& warnings);

/// The same figures as tables: the settings side by side, the first step, and the steps that
/// compiled.
std::string summary_text(const Comparison& comparison);

}  // namespace preshape::cli
