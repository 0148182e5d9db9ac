#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "shape_infer/support/json.h"
#include "tools/cli/warm/supervisor.h"

namespace preshape::cli {

/// What `preshape warm` was asked to rehearse.
struct Job {
  std::vector<std::string> command;
  int64_t world_size = 0;
  /// Ranks on each host, and whether each of those must be rehearsed.
  int64_t local_ranks = 1;
  bool each_local_rank = false;
  int64_t processes = 1;
  /// The most data-parallel replicas to rehearse, if their compiled graphs differ.
  int64_t max_replicas = 1;
  double timeout_seconds = 0;
  std::vector<int64_t> lengths;
  bool evaluate = false;
  /// Whether rank 0's pipeline is measured for the estimate, and at which of `lengths`.
  bool measure = false;
  std::vector<int64_t> measured_lengths;
  /// Where the caches are filled, if not where the trainer keeps them.
  std::filesystem::path staging;
};

/// Whether the stage of a result has compiled graphs whose cache keys no other rank shares.
bool has_rank_specific_graphs(const Json& result);

/// Runs the trainer once for each stage, and returns what each run found, in order. The other side
/// is preshape/_warm. Throws Error if a stage fails, and Interrupted.
/// A stage that was to be measured has `measuring_seconds`, and either `measurements`, which names
/// a file in the workspace, or `not_measured`, which says why there is none.
std::vector<Json> rehearse(const Job& job, const std::filesystem::path& workspace,
                           Supervisor& supervisor);

}  // namespace preshape::cli
