#pragma once

#include <filesystem>
#include <optional>

#include "tools/cli/command.h"

namespace preshape::cli {

/// What `preshape warm` was asked about the job.
struct EstimateOptions {
  /// The bytes that a rank may use.
  std::optional<double> memory;
  /// In bytes a second.
  std::optional<double> bandwidth;
  std::optional<std::filesystem::path> svg;
  std::optional<std::filesystem::path> trace;
};

/// Returns `nullopt` under --no-estimate. Throws Error, naming the option, for a bad value.
std::optional<EstimateOptions> read_estimate_options(const Arguments& arguments);

}  // namespace preshape::cli
