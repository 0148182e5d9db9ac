#pragma once

#include <memory>

#include "pp/transport.h"

namespace preshape::pp {

/// Whether this build has NCCL and this process sees a GPU.
bool nccl_available();

/// ProcessGroupNCCL on the GPU that LOCAL_RANK names, counted round the visible ones, which becomes
/// the current device. Throws Error, saying which part is missing, unless nccl_available().
std::unique_ptr<Transport> nccl_transport();

}  // namespace preshape::pp
