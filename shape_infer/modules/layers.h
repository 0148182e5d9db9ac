#pragma once

#include <string>

#include "shape_infer/modules/outline.h"

namespace preshape {

/// PythonModule::constructor, or "" if the call is more than a layer of torch.nn. Tensor-parallel
/// plans, adapters and quantisers find such layers by their class.
std::string plain_layer(const Outline& outline, const ModuleCall& call, const Scope& scope);

}  // namespace preshape
