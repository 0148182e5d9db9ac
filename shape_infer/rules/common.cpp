#include "shape_infer/rules/common.h"

#include <algorithm>

#include "shape_infer/support/text.h"

namespace preshape::rules {
namespace {

bool is_one(const Expr& size) { return size.constant() == 1; }

bool is_float8(DType dtype) { return is_floating(dtype) && dtype < DType::kFloat16; }

bool is_wide_unsigned(DType dtype) { return dtype >= DType::kUInt16 && dtype <= DType::kUInt64; }

// A lower tier counts only if it is of a higher category: boolean, integer, floating, complex.
std::optional<DType> combine_tiers(Call& call, std::optional<DType> high,
                                   std::optional<DType> low) {
  if (!high || !low) return high ? high : low;
  if (is_complex(*high)) return high;
  if (is_complex(*low)) return is_floating(*high) ? to_complex(*high) : *low;
  if (is_floating(*high)) return high;
  return *high == DType::kBool || is_floating(*low) ? promote(call, *high, *low) : *high;
}

}  // namespace

Shape part(const Shape& shape, size_t begin, size_t end) {
  end = std::min(end, shape.size());
  return {shape.data() + std::min(begin, end), shape.data() + end};
}

Shape leading(const Shape& shape, size_t trailing) {
  return part(shape, 0, shape.size() - std::min(trailing, shape.size()));
}

const Expr& from_end(const Shape& shape, size_t count) { return shape[shape.size() - count]; }

Shape concat(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Shape without(Shape shape, size_t dim) {
  if (dim < shape.size()) shape.erase(shape.begin() + static_cast<ptrdiff_t>(dim));
  return shape;
}

Shape with_inserted(Shape shape, size_t dim, const Expr& size) {
  shape.insert(shape.begin() + static_cast<ptrdiff_t>(std::min(dim, shape.size())), size);
  return shape;
}

Expr product(const Shape& shape) {
  Expr total = 1;
  for (const Expr& size : shape) total = is_one(total) ? size : total * size;
  return total;
}

Expr ceil_div(const Expr& left, const Expr& right) {
  return is_one(right) ? left : floor_div(left + right - 1, right);
}

Expr size_at(const Shape& shape, size_t dim) { return dim < shape.size() ? shape[dim] : 1; }

Expr clamp_index(Call& call, const Expr& index, const Expr& size) {
  // Tracers write an open end as the largest integer, or close to it.
  constexpr int64_t kOpen = INT64_MAX / 2;
  if (index.same(size) || index.constant() >= kOpen) return size;
  if (index.constant() == 0 || index.constant().value_or(0) <= -kOpen) return 0;
  return call.simplify(call.less(index, 0) ? max(index + size, 0) : min(index, size));
}

Expr broadcast(Call& call, const Expr& left, const Expr& right) {
  if (is_one(right) || left.same(right)) return left;
  if (is_one(left)) return right;
  constexpr std::string_view kNeeds = "shapes that broadcast";
  if (call.depends_on_data(left) || call.depends_on_data(right)) {
    const bool left_is_plain = !call.depends_on_data(left);
    const Expr& plain = left_is_plain ? left : right;
    const Expr& other = left_is_plain ? right : left;
    return call.depends_on_data(plain) || call.is(plain, 1) ? other : plain;
  }
  if (call.traced(left) == call.traced(right)) return call.equal(left, right, kNeeds);
  const bool left_stretches = call.traced(left) == 1;
  call.equal(left_stretches ? left : right, 1, kNeeds);
  return left_stretches ? right : left;
}

Shape broadcast(Call& call, const Shape& left, const Shape& right) {
  if (left.size() < right.size()) return broadcast(call, right, left);
  Shape result = left;
  const size_t offset = left.size() - right.size();
  for (size_t i = 0; i < right.size(); ++i) {
    if (is_one(right[i]) || right[i].same(left[offset + i])) continue;
    result[offset + i] = broadcast(call, left[offset + i], right[i]);
  }
  return result;
}

void require_expandable(Call& call, const Shape& from, const Shape& to) {
  constexpr std::string_view kNeeds = "a shape that expands to the result's";
  call.check(from.size() <= to.size(), kNeeds);
  for (size_t i = 0; i < from.size(); ++i) {
    const Expr& wanted = to[to.size() - from.size() + i];
    if (is_one(from[i]) || from[i].same(wanted)) continue;
    if (call.depends_on_data(from[i]) || call.depends_on_data(wanted)) continue;
    call.equal(from[i], call.traced(from[i]) == call.traced(wanted) ? wanted : 1, kNeeds);
  }
}

void require_shape(Call& call, const Shape& left, const Shape& right, std::string_view needs) {
  call.check(left.size() == right.size(), needs);
  for (size_t i = 0; i < left.size(); ++i) call.equal(left[i], right[i], needs);
}

void require_sizes(Call& call, const Shape& sizes) {
  for (const Expr& size : sizes) call.at_most(0, size, "sizes that are not negative");
}

const TensorType& ranked(Call& call, Key key, size_t least, size_t most) {
  const TensorType& tensor = call.tensor(key);
  if (tensor.shape.size() < least || tensor.shape.size() > most) {
    const std::string which =
        key.position >= 0 ? cat("argument ", key.position + 1) : std::string(key.name);
    const std::string count = least == most      ? cat(least)
                              : most == SIZE_MAX ? cat("at least ", least)
                                                 : cat(least, " to ", most);
    call.reject(cat(which, " to have ", count, " dimensions"));
  }
  return tensor;
}

std::vector<bool> chosen_dims(Call& call, Key key, size_t rank) {
  std::vector<bool> chosen(std::max<size_t>(rank, 1));
  for (const int64_t given : call.integers(key)) {
    const size_t dim = call.wrap(given, rank);
    call.check(!chosen[dim], "each dimension to be named at most once");
    chosen[dim] = true;
  }
  return chosen;
}

Shape spread(Call& call, Key key, size_t count, const Shape& fallback) {
  Shape sizes = call.sizes(key);
  if (sizes.empty()) sizes = fallback;
  if (sizes.size() == 1) sizes.resize(count, Expr(sizes[0]));
  if (sizes.size() != count) call.reject(cat(key.name, " to have 1 or ", count, " entries"));
  return sizes;
}

size_t spatial_dims(const Call& call) {
  return static_cast<size_t>(call.name().at(call.name().find_first_of("123")) - '0');
}

DType to_real(DType dtype) {
  if (dtype == DType::kComplex32) return DType::kFloat16;
  if (dtype == DType::kComplex64) return DType::kFloat32;
  return dtype == DType::kComplex128 ? DType::kFloat64 : dtype;
}

DType to_complex(DType dtype) {
  if (dtype == DType::kFloat16) return DType::kComplex32;
  if (dtype == DType::kFloat64) return DType::kComplex128;
  // PyTorch's versions differ on whether there is a complex bfloat16.
  if (dtype == DType::kBFloat16) Call::refuse("bfloat16 has no settled complex counterpart");
  return is_complex(dtype) ? dtype : DType::kComplex64;
}

DType promote(Call& call, DType left, DType right) {
  if (left == right) return left;
  const DType low = std::min(left, right);
  const DType high = std::max(left, right);
  call.check(!is_float8(low) && !is_float8(high) && !is_wide_unsigned(high) &&
                 (!is_wide_unsigned(low) || is_floating(high)),
             "dtypes that have a common one");
  if (is_complex(high)) return to_complex(promote(call, to_real(low), to_real(high)));
  if (low == DType::kFloat16 && high == DType::kBFloat16) return DType::kFloat32;
  return low == DType::kUInt8 && high == DType::kInt8 ? DType::kInt16 : high;
}

DType result_type(Call& call, std::initializer_list<Key> keys) {
  std::optional<DType> tiers[3];
  for (const Key& key : keys) {
    if (!call.has(key)) continue;
    const Operand operand = call.operand(key);
    std::optional<DType>& tier = tiers[static_cast<size_t>(operand.tier)];
    tier = tier ? promote(call, *tier, operand.dtype) : operand.dtype;
  }
  const auto result = combine_tiers(call, tiers[2], combine_tiers(call, tiers[1], tiers[0]));
  call.check(result.has_value(), "an operand");
  return *result;
}

bool can_cast(DType from, DType to) {
  if (is_complex(from)) return is_complex(to);
  if (is_floating(from)) return !is_integral(to);
  return from == DType::kBool || to != DType::kBool;
}

void refuse_if_empty(const TensorType& tensor) {
  if (product(tensor.shape).constant() == 0) {
    Call::refuse("PyTorch skips its checks on a tensor with no elements");
  }
}

DType same_dtype(Call& call, std::initializer_list<Key> keys) {
  const DType dtype = call.tensor(*keys.begin()).dtype;
  for (const Key& key : keys) {
    if (!call.has(key) || call.tensor(key).dtype == dtype) continue;
    for (const Key& other : keys) {
      if (call.has(other)) refuse_if_empty(call.tensor(other));
    }
    call.reject("tensors of one dtype");
  }
  return dtype;
}

const TensorType& floating(Call& call, const TensorType& tensor) {
  if (is_integral(tensor.dtype)) refuse_if_empty(tensor);
  call.check(!is_integral(tensor.dtype), "a floating-point tensor");
  return tensor;
}

void like_first(Call& call) { call.give(call.tensor(0)); }

}  // namespace preshape::rules
