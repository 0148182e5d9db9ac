#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <string>
#include <vector>

#include "shape_infer/plan/plan.h"

/// Between LibTorch's values and the core's descriptions of them.
namespace preshape::pp {

using Tensors = std::vector<at::Tensor>;

at::ScalarType scalar_type(DType dtype);

/// `gradient` is set where a tensor requires one. Throws Error on a tensor that is undefined, is
/// not dense, or has a dtype that no plan can name.
Signature signature_of(const Tensors& tensors);

/// A dense tensor of the type that `type` gives, over the first of `bytes`.
at::Tensor typed(const at::Tensor& bytes, const BoundTensor& type);

/// The bytes of the tensor in the contiguous layout, with no copy if it has that layout already.
at::Tensor bytes_of(const at::Tensor& tensor);

/// The message without LibTorch's C++ stack.
std::string message_of(const std::exception& error);

}  // namespace preshape::pp
