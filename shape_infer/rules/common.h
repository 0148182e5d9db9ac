#pragma once

#include <initializer_list>
#include <vector>

#include "shape_infer/rules/call.h"

// What the families of rules share: broadcasting, type promotion and common checks.
namespace preshape::rules {

/// Dimensions `begin` to `end`, not including `end`.
Shape part(const Shape& shape, size_t begin, size_t end = SIZE_MAX);
/// All but the last `trailing` dimensions.
Shape leading(const Shape& shape, size_t trailing);
/// The last size is number 1. The shape must have `count` dimensions or more.
const Expr& from_end(const Shape& shape, size_t count);
Shape concat(Shape front, const Shape& back);
Shape without(Shape shape, size_t dim);
Shape with_inserted(Shape shape, size_t dim, const Expr& size);
Expr product(const Shape& shape);
Expr ceil_div(const Expr& left, const Expr& right);
/// A tensor of no dimensions counts as having one, of size 1.
Expr size_at(const Shape& shape, size_t dim);

/// Where a bound of a Python slice falls in a dimension of `size`.
Expr clamp_index(Call& call, const Expr& index, const Expr& size);
Expr broadcast(Call& call, const Expr& left, const Expr& right);
Shape broadcast(Call& call, const Shape& left, const Shape& right);
void require_expandable(Call& call, const Shape& from, const Shape& to);
void require_shape(Call& call, const Shape& left, const Shape& right, std::string_view needs);
void require_sizes(Call& call, const Shape& sizes);
/// The tensor argument `key`, with from `least` to `most` dimensions.
const TensorType& ranked(Call& call, Key key, size_t least, size_t most = SIZE_MAX);
/// Which of `rank` dimensions the list `key` names. It may not name one twice.
std::vector<bool> chosen_dims(Call& call, Key key, size_t rank);
/// The list `key` with `count` entries, which a single one stands for.
Shape spread(Call& call, Key key, size_t count, const Shape& fallback = {});
/// The 2 of an operator named like "conv2d".
size_t spatial_dims(const Call& call);

constexpr bool is_integral(DType dtype) { return !is_differentiable(dtype); }
/// Integers and booleans become the default floating-point dtype.
constexpr DType to_floating(DType dtype) { return is_integral(dtype) ? DType::kFloat32 : dtype; }
DType to_real(DType dtype);
DType to_complex(DType dtype);
DType promote(Call& call, DType left, DType right);
/// torch.result_type of those arguments that are present.
DType result_type(Call& call, std::initializer_list<Key> keys);
/// Whether PyTorch writes a result of dtype `from` into a tensor of dtype `to`.
bool can_cast(DType from, DType to);
/// For a call that is about to be rejected.
void refuse_if_empty(const TensorType& tensor);
/// The dtype that those of the tensor arguments that are present must share.
DType same_dtype(Call& call, std::initializer_list<Key> keys);
/// Returns `tensor` once it is checked.
const TensorType& floating(Call& call, const TensorType& tensor);
void floating(Call& call, TensorType&& tensor) = delete;

/// The rule of an operator whose result is like its first argument.
void like_first(Call& call);

}  // namespace preshape::rules
