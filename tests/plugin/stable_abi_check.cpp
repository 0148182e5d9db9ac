// Does not compile if a declaration of ours differs from PyTorch's.
#include "plugin/ops/stable_abi.h"

#define TORCH_TARGET_VERSION 0x020a000000000000
#include <torch/csrc/stable/c/shim.h>
