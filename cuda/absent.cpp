// Stands in for nccl.cpp in a build without CUDA.
#include "cuda/nccl.h"
#include "shape_infer/support/error.h"

namespace preshape::pp {

bool nccl_available() { return false; }

std::unique_ptr<Transport> nccl_transport() {
  throw Error(
      "this build has no NCCL: it needs a CUDA build of LibTorch, the CUDA Toolkit and NCCL");
}

}  // namespace preshape::pp
