#pragma once

#include <string>
#include <vector>

#include "pp/estimate/measurements.h"
#include "shape_infer/support/json.h"

namespace preshape::cli {

/// The modules of one stage, as `named_modules()` spells them.
struct StageModules {
  struct Module {
    std::string name;
    bool has_parameters = false;
  };

  /// The module whose children are the blocks, and their names in it.
  std::string container;
  std::vector<int64_t> block_numbers;
  /// Why the blocks were not measured one by one; else empty.
  std::string block_obstacle;
  /// All that are in no block, parents first.
  std::vector<Module> modules;
};

/// All that the stages of one pipeline have reported.
struct MeasuredJob {
  estimate::Measurements measured;
  /// For each of `measured.ranks`, its rank in the job.
  std::vector<int64_t> ranks;
  std::vector<StageModules> stages;
  /// The memory of the smallest device. A CPU has none.
  std::optional<double> capacity;
  std::vector<int64_t> ranks_without_optimizer;
  bool is_sharded = false;
  bool routes = false;
  /// "torchtitan", "nemo_automodel" or empty.
  std::string trainer;
};

/// Reads the files that preshape/_pipelining/rehearsal/measurements.py wrote. `results` is what
/// rehearse() returned. Throws Error if a stage was not measured, or the stages do not agree.
MeasuredJob read_measurements(const std::vector<Json>& results);

}  // namespace preshape::cli
