#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

Shape broadcast_all(Call& call, std::initializer_list<Key> keys) {
  Shape shape;
  for (const Key& key : keys) {
    if (!call.has(key)) continue;
    const Shape& next = *call.operand(key).shape;
    shape = shape.empty() ? next : broadcast(call, shape, next);
  }
  return shape;
}

void promoted(Call& call, std::initializer_list<Key> keys) {
  call.give(broadcast_all(call, keys), result_type(call, keys));
}

void arithmetic(Call& call) {
  call.check(call.tensor(0).dtype != DType::kBool, "a tensor that is not boolean");
  like_first(call);
}

void activation(Call& call) { call.give(floating(call, call.tensor(0))); }

void transcendental(Call& call) {
  const TensorType& self = call.tensor(0);
  call.give(self.shape, to_floating(self.dtype));
}

void magnitude(Call& call) {
  const TensorType& self = call.tensor(0);
  call.give(self.shape, to_real(call.name() == "angle" ? to_floating(self.dtype) : self.dtype));
}

void conjugate(Call& call) {
  if (!is_complex(call.tensor(0).dtype)) return call.give_alias();
  like_first(call);
}

void square(Call& call) {
  const TensorType& self = call.tensor(0);
  call.give(self.shape, self.dtype == DType::kBool ? DType::kInt64 : self.dtype);
}

void predicate(Call& call) { call.give(call.tensor(0).shape, DType::kBool); }

void polygamma(Call& call) {
  const TensorType& self = call.tensor(call.in_place() ? 0 : 1);
  call.give(self.shape, to_floating(self.dtype));
}

void frexp(Call& call) {
  activation(call);
  call.give(call.tensor(0).shape, DType::kInt32);
}

void binary(Call& call) { promoted(call, {0, 1}); }

void subtract(Call& call) {
  call.check(call.operand(0).dtype != DType::kBool && call.operand(1).dtype != DType::kBool,
             "operands that are not boolean");
  binary(call);
}

void bitwise(Call& call) {
  call.check(is_integral(result_type(call, {0, 1})), "integer or boolean operands");
  binary(call);
}

void bitwise_not(Call& call) {
  call.check(is_integral(call.tensor(0).dtype), "an integer or boolean tensor");
  like_first(call);
}

void ordered(Call& call) {
  call.check(!is_complex(result_type(call, {0, 1})), "operands that are not complex");
  binary(call);
}

void binary_floating(Call& call) {
  call.give(broadcast_all(call, {0, 1}), to_floating(result_type(call, {0, 1})));
}

void divide(Call& call) {
  const std::string_view rounding = call.text("rounding_mode");
  if (rounding.empty()) return binary_floating(call);
  call.check(rounding == "floor" || rounding == "trunc", "floor or trunc as the rounding mode");
  ordered(call);
}

void float_power(Call& call) {
  const bool complex = is_complex(call.operand(0).dtype) || is_complex(call.operand(1).dtype);
  call.give(broadcast_all(call, {0, 1}), complex ? DType::kComplex128 : DType::kFloat64);
}

void compare(Call& call) { call.give(broadcast_all(call, {0, 1}), DType::kBool); }

void make_complex(Call& call) {
  const DType dtype = same_dtype(call, {0, 1});
  call.check(is_floating(dtype), "floating-point tensors");
  call.give(broadcast_all(call, {0, 1}), to_complex(dtype));
}

void ternary(Call& call) { promoted(call, {0, 1, 2}); }

void lerp(Call& call) {
  floating(call, call.tensor(0));
  call.give(broadcast_all(call, {0, 1, 2}), same_dtype(call, {0, 1}));
}

void clamp(Call& call) {
  call.check(call.has("min") || call.has("max"), "a lower or an upper bound");
  promoted(call, {0, "min", "max"});
}

void where(Call& call) {
  const TensorType& condition = call.tensor(0);
  if (!call.has(1)) {
    const Expr count = call.from_data(0, {.min = 0});
    for (size_t i = 0; i < std::max<size_t>(condition.shape.size(), 1); ++i) {
      call.give({count}, DType::kInt64);
    }
    return;
  }
  call.check(condition.dtype <= DType::kUInt8, "a boolean condition");
  call.give(broadcast_all(call, {0, 1, 2}), result_type(call, {1, 2}));
}

void masked_fill(Call& call) {
  call.check(call.tensor(1).dtype == DType::kBool, "a boolean mask");
  if (call.name() == "masked_fill") {
    call.check(call.operand(2).shape->empty(), "a value of no dimensions");
  } else {
    same_dtype(call, {0, 2});
  }
  call.give(broadcast_all(call, {0, 1}), call.tensor(0).dtype);
}

void prelu(Call& call) {
  const TensorType& self = call.tensor(0);
  const Expr slopes = product(ranked(call, 1, 0, 1).shape);
  if (!call.is(slopes, 1)) call.equal(size_at(self.shape, 1), slopes, "a weight for each channel");
  call.give(self.shape, same_dtype(call, {0, 1}));
}

void glu(Call& call) {
  TensorType result = floating(call, ranked(call, 0, 1));
  Expr& size = result.shape[call.dim("dim", result.shape.size(), -1)];
  call.equal(mod(size, 2), 0, "an even size to halve");
  size = floor_div(size, 2);
  call.give(result);
}

}  // namespace

void add_pointwise(Registry& registry) {
  registry.add("sign sgn nan_to_num", like_first);
  registry.add("conj_physical", conjugate);
  registry.add("neg negative relu relu6 hardtanh threshold ceil floor round trunc fix", arithmetic);
  registry.add(
      "gelu silu mish elu selu celu leaky_relu rrelu hardsigmoid hardswish hardshrink softshrink "
      "softplus log_sigmoid frac",
      activation);
  registry.add(
      "acos acosh asin asinh atan atanh arccos arccosh arcsin arcsinh arctan arctanh cos cosh sin "
      "sinh sinc tan tanh exp exp2 expm1 log log10 log1p log2 logit sigmoid sqrt rsqrt reciprocal "
      "erf erfc erfinv digamma lgamma mvlgamma i0 deg2rad rad2deg special_entr special_erf "
      "special_erfc special_erfcx special_erfinv special_exp2 special_expit special_expm1 "
      "special_i0 special_i0e special_i1 special_i1e special_log1p special_log_ndtr special_logit "
      "special_ndtr special_ndtri special_digamma special_gammaln special_sinc",
      transcendental);
  registry.add("abs absolute angle", magnitude);
  registry.add("square", square);
  registry.add("isnan isinf isfinite isposinf isneginf isreal signbit logical_not", predicate);
  registry.add("polygamma special_polygamma", polygamma);
  registry.add("frexp", frexp);
  registry.add("add mul multiply pow logaddexp logaddexp2", binary);
  registry.add("sub subtract rsub", subtract);
  registry.add(
      "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd lcm __and__ "
      "__or__ __xor__ __lshift__ __rshift__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__",
      bitwise);
  registry.add("bitwise_not", bitwise_not);
  registry.add(
      "maximum minimum fmax fmin clamp_min clamp_max remainder fmod floor_divide hypot nextafter "
      "heaviside igamma igammac",
      ordered);
  registry.add(
      "true_divide atan2 arctan2 copysign xlogy special_xlogy special_xlog1py special_zeta",
      binary_floating);
  registry.add("div divide", divide);
  registry.add("float_power", float_power);
  registry.add("eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose",
               compare);
  registry.add("logical_and logical_or logical_xor", compare, Gradient::kFromFirst);
  registry.add("complex polar", make_complex);
  registry.add("addcmul addcdiv", ternary);
  registry.add("lerp", lerp);
  registry.add("clamp clip", clamp);
  registry.add("where", where);
  registry.add("masked_fill masked_scatter", masked_fill);
  registry.add("prelu", prelu);
  registry.add("glu", glu);
}

}  // namespace preshape::rules
