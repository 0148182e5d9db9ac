#pragma once

#include <vector>

#include "shape_infer/support/json.h"
#include "tools/cli/estimate/options.h"

namespace preshape::cli {

/// The `estimate` of docs/estimates.md, from what rehearse() returned. It also writes the pictures.
/// It throws nothing: a failure gives an object whose `failure` says why. `lengths` are those of
/// --lengths, and `overlapped` says whether stages were rehearsed side by side.
Json estimate_findings(const std::vector<Json>& results, const EstimateOptions& options,
                       const std::vector<int64_t>& lengths, bool overlapped);

/// Throws Error if the user gave a size, unless every rank is known to fit in it.
void check_fit(const Json& estimate, const EstimateOptions& options);

}  // namespace preshape::cli
