#pragma once

#include <string>
#include <vector>

#include "shape_infer/support/json.h"

namespace preshape::cli {

/// The "stages" of docs/warm.md, from what rehearse() returned.
Json stage_findings(const std::vector<Json>& results);
std::string findings_text(const Json& stages);

}  // namespace preshape::cli
