#pragma once

#include <string>

#include "shape_infer/support/json.h"

namespace preshape::cli {

/// What estimate_findings() returned, for a terminal. It is empty for null.
std::string estimate_text(const Json& estimate);

}  // namespace preshape::cli
