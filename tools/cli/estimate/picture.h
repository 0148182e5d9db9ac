#pragma once

#include "pp/estimate/simulation.h"
#include "tools/cli/estimate/reader.h"
#include "tools/cli/timeline.h"

namespace preshape::cli {

/// A timeline of estimated steps, with no panel yet.
Timeline estimated_timeline();

Timeline::Panel step_panel(const std::string& title, const MeasuredJob& job,
                           const estimate::Costs& costs, const estimate::SimulatedStep& step);

}  // namespace preshape::cli
