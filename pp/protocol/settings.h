#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace preshape {

enum class Activation {
  kOff,
  kOn,
  /// The warm-up round runs, and the plan is compared with what the stages really send.
  kShadow,
  /// The warm-up round runs, and preshape only times it.
  kMeasure,
};

enum class Priming { kAuto, kAlways, kNever };

/// The PRESHAPE variables, which docs/configuration.md describes. An empty path is an unset one.
struct Settings {
  Activation activation = Activation::kOff;
  std::filesystem::path cache_dir;
  std::filesystem::path plan;
  std::filesystem::path save_plan;
  std::filesystem::path report;
  bool fixed_shapes = false;
  bool strict = false;
  Priming prime = Priming::kAuto;
  std::vector<int64_t> varying_dims;
  std::filesystem::path bundle;
};

/// Values from a trainer's flags, by variable name, such as {"PRESHAPE", "1"}.
using Overrides = std::map<std::string, std::string>;

/// Reads PRESHAPE alone. An override of "1" leaves `shadow` and `measure` in force, since they are
/// ways of being on. Throws Error on a misspelt value.
Activation read_activation(const Overrides& overrides = {});

/// Reads every variable and applies PRESHAPE_LOG. Throws Error on a misspelt value, and warns once
/// about a misspelt variable.
Settings read_settings(const Overrides& overrides = {});

}  // namespace preshape
