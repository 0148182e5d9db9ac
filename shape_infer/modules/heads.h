#pragma once

#include <vector>

#include "shape_infer/graph/graph.h"

namespace preshape {

/// Turns into -1 the constant in a reshape or an expansion that would be the number of heads. That
/// changes no result, but lets the node run on a tensor-parallel shard. `types` is by value.
void free_head_count(Node& node, const std::vector<Type>& types, const Facts& facts);

}  // namespace preshape
