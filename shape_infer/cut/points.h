#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shape_infer/cut/flow.h"

namespace preshape {

/// A module, and the position before its first node.
struct CutPoint {
  std::string module;
  uint32_t position = 0;
  /// It begins within a nested graph, where there can be no cut.
  bool nested = false;
};

/// Every module that runs, containers included, in the order in which they begin.
std::vector<CutPoint> module_starts(const Model& model);

/// The cuts before the named modules. Throws Error on one that is unknown, out of order or
/// impossible, with the nearest that works.
std::vector<CutPoint> named_cuts(const Flow& flow, const std::vector<std::string>& modules);

/// The cuts that balance compute over `stages`, and of those nearly as good, the narrowest.
std::vector<CutPoint> balanced_cuts(const Flow& flow, int64_t stages);

}  // namespace preshape
