#pragma once

#include <functional>
#include <string>
#include <vector>

#include "pp/protocol/agreement.h"
#include "shape_infer/graph/graph.h"

namespace preshape::pp {

/// Answers a TraceRequest with the shape rules. `read` gives the stage's graph for inputs of the
/// types given. Throws Error if an output is not a tensor whose size follows from the inputs'.
Json infer_findings(const TraceRequest& request, const std::string& device,
                    const std::function<Model(std::vector<TensorType>)>& read);

}  // namespace preshape::pp
