#pragma once

#include <functional>

#include "pp/protocol/step.h"
#include "shape_infer/cache/cache.h"

namespace preshape::pp {

struct StageTracer {
  /// Infers the stage's outputs without running it, as make_case takes them. If it throws, they are
  /// learnt as the stage runs.
  std::function<Json(const action::Trace& request)> trace;
  /// Under which either is cached.
  std::function<CacheKey()> key;
};

}  // namespace preshape::pp
