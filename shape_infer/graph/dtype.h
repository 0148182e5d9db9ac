#pragma once

#include <cstdint>
#include <string_view>

namespace preshape {

/// Files spell dtypes by name, so these numbers are no part of any format.
enum class DType : uint8_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kFloat8E8M0FNU,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
};

/// PyTorch's name without "torch.", such as "bfloat16".
std::string_view dtype_name(DType dtype);
/// Throws Error, with the nearest name, if `name` is not one that dtype_name gives.
DType parse_dtype(std::string_view name);
int64_t dtype_bytes(DType dtype);

constexpr bool is_complex(DType dtype) { return dtype >= DType::kComplex32; }
constexpr bool is_floating(DType dtype) {
  return dtype >= DType::kFloat8E4M3FN && !is_complex(dtype);
}
constexpr bool is_differentiable(DType dtype) { return is_floating(dtype) || is_complex(dtype); }

}  // namespace preshape
