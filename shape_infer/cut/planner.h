#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "shape_infer/cache/cache.h"
#include "shape_infer/graph/graph.h"
#include "shape_infer/plan/plan.h"

namespace preshape {

/// Where to cut one model: give `split` or `stages`. Stages that are already split take neither.
struct PlanRequest {
  /// The modules that begin stages 1, 2, ..., as named_modules() spells them.
  std::vector<std::string> split;
  std::optional<int64_t> stages;
  /// See InferOptions.
  bool rules_only = false;
};

/// Every function here throws Error, with the cause, if there is no such plan.
Plan make_plan(const Model& model, const PlanRequest& request);

/// The plan of stages that are already split. The outputs of each are the first inputs of the
/// next, and the trainer supplies any further ones.
Plan join_stages(std::vector<Model> stages, bool rules_only = false);

/// Plans one archive, or one for each stage. A cache hit reads the graph's bytes and parses
/// nothing.
Plan plan_files(const std::vector<std::filesystem::path>& paths, const PlanRequest& request,
                const Cache& cache);

/// The same for an ExportedProgram as JSON text.
Plan plan_program(const std::string& text, const PlanRequest& request, const Cache& cache);

/// Sets the plan's symbols and conditions, leaving out those that depend on data.
void add_facts(const Facts& facts, Plan& plan);

}  // namespace preshape
