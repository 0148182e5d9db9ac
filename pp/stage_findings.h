#pragma once

#include <functional>
#include <string>
#include <vector>

#include "pp/protocol/step.h"
#include "shape_infer/graph/graph.h"
#include "shape_infer/support/error.h"

namespace preshape::pp {

struct ValueDependent : Error {
  using Error::Error;
};

/// Answers a action::Trace with the shape rules. `read` gives the stage's graph for inputs of the
/// types given. Throws ValueDependent if the size of an output does not follow from the inputs',
/// and Error if it is no tensor.
Json infer_findings(const action::Trace& request, const std::string& device,
                    const std::function<Model(std::vector<TensorType>)>& read);

}  // namespace preshape::pp
