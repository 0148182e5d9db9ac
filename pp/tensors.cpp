#include "pp/tensors.h"

#include <algorithm>
#include <array>

#include "pp/protocol/payload.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

/// In the order of DType.
constexpr std::array kScalarTypes = {at::kBool,
                                     at::kByte,
                                     at::kUInt16,
                                     at::kUInt32,
                                     at::kUInt64,
                                     at::kChar,
                                     at::kShort,
                                     at::kInt,
                                     at::kLong,
                                     at::kFloat8_e4m3fn,
                                     at::kFloat8_e4m3fnuz,
                                     at::kFloat8_e5m2,
                                     at::kFloat8_e5m2fnuz,
                                     at::kFloat8_e8m0fnu,
                                     at::kHalf,
                                     at::kBFloat16,
                                     at::kFloat,
                                     at::kDouble,
                                     at::kComplexHalf,
                                     at::kComplexFloat,
                                     at::kComplexDouble};
static_assert(kScalarTypes.size() == static_cast<size_t>(DType::kComplex128) + 1);

}  // namespace

at::ScalarType scalar_type(DType dtype) { return kScalarTypes.at(static_cast<size_t>(dtype)); }

Signature signature_of(const Tensors& tensors) {
  Signature signature;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested()) {
      throw Error(cat("tensor ", signature.size(), " is undefined, sparse or nested"));
    }
    const auto found = std::ranges::find(kScalarTypes, tensor.scalar_type());
    if (found == kScalarTypes.end()) {
      throw Error(cat("a tensor of ", c10::toString(tensor.scalar_type()), " cannot be planned"));
    }
    signature.push_back({.shape = tensor.sizes().vec(),
                         .dtype = static_cast<DType>(found - kScalarTypes.begin()),
                         .requires_grad = tensor.requires_grad(),
                         .gradient = tensor.requires_grad()});
  }
  return signature;
}

at::Tensor typed(const at::Tensor& bytes, const BoundTensor& type) {
  return bytes.narrow(0, 0, byte_count(type))
      .view(scalar_type(type.dtype))
      .view(type.shape)
      .detach();
}

at::Tensor bytes_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.detach().resolve_conj().resolve_neg().contiguous();
  return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

}  // namespace preshape::pp
