#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shape_infer/plan/plan.h"

namespace preshape {

/// Compares what `stage` is about to send with what its neighbour is about to receive. Returns
/// nothing if the transfer is safe, else a message that names the boundary, the tensor and both
/// types. An output that needs a gradient is unsafe where the plan sends none back.
std::optional<std::string> check_outputs(int64_t stage, const Signature& planned,
                                         const Signature& actual);

/// "float32 [4, 2048]", and the placements of a DTensor.
std::string describe(const BoundTensor& tensor);

}  // namespace preshape
