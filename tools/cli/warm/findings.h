#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "shape_infer/support/json.h"
#include "tools/cli/warm/launcher.h"

namespace preshape::cli {

// These build the fields that docs/warm.md describes. `results` is what rehearse() returned.
Json stage_findings(const std::vector<Json>& results);
Json miss_findings(const Job& job, const std::vector<Json>& results);
Json diverted_findings(const std::map<std::string, std::string>& diverted);
Json warnings(const std::vector<Json>& results, bool bundle_lacks_code,
              const std::set<std::string>& successors);

/// All the findings, for a terminal.
std::string findings_text(const Json& findings);
std::string diverted_text(const Json& diverted);
std::string warnings_text(const Json& warnings);

}  // namespace preshape::cli
