#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

std::string_view function(const Call& call) {
  return call.name().substr(call.name().rfind('.') + 1);
}

bool any_float(Call& call) {
  return !is_integral(call.operand(0).dtype) ||
         (call.has(1) && !is_integral(call.operand(1).dtype));
}

void size(Call& call) {
  const Shape& shape = ranked(call, 0, 1).shape;
  call.give_scalar(shape[call.dim(1, shape.size())]);
}

void numel(Call& call) { call.give_scalar(product(call.tensor(0).shape)); }

void item(Call& call) {
  const TensorType& self = call.tensor(0);
  call.equal(product(self.shape), 1, "a tensor of one element");
  if (is_complex(self.dtype)) Call::refuse("complex numbers are not tracked");
  if (self.dtype == DType::kBool || call.name() == "is_nonzero") {
    return call.give_scalar(eq(call.from_data(0, {.min = 0, .max = 1}), 1));
  }
  call.give_scalar(is_floating(self.dtype) ? Type(FloatType{}) : Type(call.from_data(0, {})));
}

void scalar_arithmetic(Call& call) {
  if (any_float(call)) return call.give_scalar(FloatType{});
  const std::string_view name = function(call);
  const Expr left = call.size(0);
  if (name == "pos") return call.give_scalar(left);
  if (name == "neg") return call.give_scalar(-left);
  if (name == "abs") return call.give_scalar(call.simplify(max(left, -left)));
  const Expr right = call.size(1);
  if (name == "add") return call.give_scalar(left + right);
  if (name == "sub") return call.give_scalar(left - right);
  if (name == "mul") return call.give_scalar(left * right);
  if (name == "sym_min") return call.give_scalar(call.simplify(min(left, right)));
  if (name == "sym_max") return call.give_scalar(call.simplify(max(left, right)));
  call.require(ne(right, 0), "a divisor other than 0");
  call.give_scalar(call.simplify(name == "mod" ? mod(left, right) : floor_div(left, right)));
}

void power(Call& call) {
  if (any_float(call)) return call.give_scalar(FloatType{});
  const int64_t exponent = call.integer(1);
  if (exponent < 0) return call.give_scalar(FloatType{});
  if (exponent > 62) Call::refuse("its exponent is too large");
  call.give_scalar(product(Shape(static_cast<size_t>(exponent), call.size(0))));
}

void scalar_sum(Call& call) {
  Expr total = 0;
  for (int i = 0; call.has(i); ++i) {
    for (const Expr& term : call.sizes(i)) total = total + term;
  }
  call.give_scalar(total);
}

void to_float(Call& call) { call.give_scalar(FloatType{}); }

void to_integer(Call& call) {
  if (any_float(call)) Call::refuse("the values of floats are not tracked");
  call.give_scalar(call.size(0));
}

void compare_scalars(Call& call) {
  if (any_float(call)) return call.give_scalar(eq(call.from_data(0, {.min = 0, .max = 1}), 1));
  const std::string_view name = function(call);
  const Expr left = call.size(name.starts_with('g') ? 1 : 0);
  const Expr right = call.size(name.starts_with('g') ? 0 : 1);
  call.give_scalar(name == "eq"          ? eq(left, right)
                   : name == "ne"        ? ne(left, right)
                   : name.ends_with('t') ? lt(left, right)
                                         : le(left, right));
}

void logic(Call& call) {
  if (function(call) == "sym_not") return call.give_scalar(negate(call.condition(0)));
  if (call.operand(0).dtype != DType::kBool) Call::refuse("the bits of integers are not tracked");
  const std::vector<Condition> parts{call.condition(0), call.condition(1)};
  call.give_scalar(function(call) == "and_" ? all_of(parts) : any_of(parts));
}

void choose(Call& call) { call.give_scalar(call.size(call.flag(0) ? 1 : 2)); }

void assert_scalar(Call& call) { call.require(call.condition(0), "its condition to hold"); }

void nothing(Call& /*call*/) {}

}  // namespace

void add_scalars(Registry& registry) {
  registry.add("sym_size size", size);
  registry.add("sym_numel numel", numel);
  registry.add("item _local_scalar_dense is_nonzero", item);
  registry.add(
      "_operator.add _operator.sub _operator.mul _operator.floordiv _operator.mod _operator.neg "
      "_operator.pos _operator.abs torch.sym_min torch.sym_max",
      scalar_arithmetic);
  registry.add("_operator.pow", power);
  registry.add("torch.sym_sum", scalar_sum);
  registry.add("_operator.truediv torch.sym_float torch._sym_sqrt math.sqrt", to_float);
  registry.add("torch.sym_int math.trunc math.floor math.ceil", to_integer);
  registry.add("_operator.eq _operator.ne _operator.lt _operator.le _operator.gt _operator.ge",
               compare_scalars);
  registry.add("_operator.and_ _operator.or_ torch.sym_not", logic);
  registry.add("torch.sym_ite", choose);
  registry.add("_assert_scalar", assert_scalar);
  registry.add(
      "_assert_tensor_metadata _assert_async sym_constrain_range sym_constrain_range_for_size",
      nothing);
}

}  // namespace preshape::rules
