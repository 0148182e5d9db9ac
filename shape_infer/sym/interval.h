#pragma once

#include "shape_infer/sym/facts.h"

namespace preshape {

/// Bounds on `value` by interval arithmetic. A symbol that `ranges` lacks is unbounded.
Range interval(const Expr& value, const std::map<std::string, Range, std::less<>>& ranges);

}  // namespace preshape
