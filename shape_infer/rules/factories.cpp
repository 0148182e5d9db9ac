#include <cmath>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void give_new(Call& call, const Shape& shape, DType usual, std::string_view device = "cpu") {
  require_sizes(call, shape);
  call.set_device(call.device("device", device));
  call.give(shape, call.dtype("dtype", usual));
}

void sized(Call& call) { give_new(call, call.sizes("size"), DType::kFloat32); }

void full(Call& call) { give_new(call, call.sizes(0), call.operand(1).dtype); }

void randint(Call& call) { give_new(call, call.sizes("size"), DType::kInt64); }

void randperm(Call& call) { give_new(call, {call.size(0)}, DType::kInt64); }

void eye(Call& call) {
  give_new(call, {call.size(0), call.size(call.has("m") ? 1 : 0)}, DType::kFloat32);
}

void window(Call& call) { give_new(call, {call.size(0)}, DType::kFloat32); }

void refuse_if_trainable(Call& call, Key key) {
  if (call.is_tensor(key) && call.tensor(key).requires_grad) {
    Call::refuse("PyTorch defines no gradient for it");
  }
}

void linspace(Call& call) {
  refuse_if_trainable(call, 0);
  refuse_if_trainable(call, 1);
  const bool complex = is_complex(call.operand(0).dtype) || is_complex(call.operand(1).dtype);
  give_new(call, {call.size(2)}, complex ? DType::kComplex64 : DType::kFloat32);
}

void like(Call& call) {
  if (call.name() == "randint_like") refuse_if_trainable(call, 0);
  const TensorType& self = call.tensor(0);
  call.set_device(call.device("device", self.device));
  call.give(self.shape, call.dtype("dtype", self.dtype));
}

void new_sized(Call& call) {
  give_new(call, call.sizes(1), call.tensor(0).dtype, call.tensor(0).device);
}

void arange(Call& call) {
  constexpr std::string_view kNeeds = "a step that leads from the start to the end";
  constexpr double kExact = 1e15;
  bool integers = true;
  bool whole = true;
  for (const char* key : {"start", "end", "step"}) {
    if (!call.has(key) || is_integral(call.operand(key).dtype)) continue;
    const std::optional<double> value = call.number(key);
    if (!value) Call::refuse("a bound is a computed float");
    integers = false;
    whole = whole && std::floor(*value) == *value && std::abs(*value) < kExact;
  }
  const DType dtype = call.dtype("dtype", integers ? DType::kInt64 : DType::kFloat32);
  if (whole) {
    const auto bound = [&call](const char* key, int64_t usual) {
      const bool real = call.has(key) && !is_integral(call.operand(key).dtype);
      return real ? Expr(static_cast<int64_t>(*call.number(key))) : call.size(key, usual);
    };
    const Expr step = bound("step", 1);
    const bool down = call.less(step, 0);
    const Expr span =
        down ? bound("start", 0) - bound("end", 0) : bound("end", 0) - bound("start", 0);
    call.at_most(1, down ? -step : step, kNeeds);
    call.at_most(0, span, kNeeds);
    return give_new(call, {call.simplify(ceil_div(span, down ? -step : step))}, dtype);
  }
  if (dtype == DType::kInt64) Call::refuse("versions differ on fractional bounds with int64");
  const auto bound = [&call](const char* key, double usual) {
    return call.number(key) ? *call.number(key)
           : call.has(key)  ? static_cast<double>(call.integer(key))
                            : usual;
  };
  const double count = (bound("end", 0) - bound("start", 0)) / bound("step", 1);
  call.check(count >= 0 && count < kExact, kNeeds);
  give_new(call, {static_cast<int64_t>(std::ceil(count))}, dtype);
}

void to(Call& call) {
  const TensorType& self = call.tensor(0);
  const TensorType& model = call.is_tensor(1) ? call.tensor(1) : self;
  const DType dtype = call.dtype("dtype", model.dtype);
  const std::string_view device = call.device("device", model.device);
  call.set_device(device);
  if (dtype == self.dtype && device == self.device && !call.flag("copy")) return call.give_alias();
  call.give(self.shape, dtype);
}

void copy(Call& call) {
  require_expandable(call, call.tensor(1).shape, call.tensor(0).shape);
  like_first(call);
}

void fill(Call& call) {
  call.check(call.operand(1).shape->empty(), "a value of no dimensions");
  like_first(call);
}

void normal(Call& call) {
  if (call.in_place()) return like_first(call);
  if (call.has("size")) return sized(call);
  const DType dtype = call.tensor(call.is_tensor(0) ? 0 : 1).dtype;
  const Shape none;
  call.give(broadcast(call, *call.operand(0).shape, call.has(1) ? *call.operand(1).shape : none),
            dtype);
}

void resize(Call& call) {
  require_sizes(call, call.sizes(1));
  call.give(call.sizes(1), call.tensor(0).dtype);
}

void multinomial(Call& call) {
  Shape shape = floating(call, ranked(call, 0, 1, 2)).shape;
  call.at_most(1, call.size(1), "at least one sample");
  shape.back() = call.size(1);
  call.give(shape, DType::kInt64);
}

}  // namespace

void add_factories(Registry& registry) {
  constexpr Gradient kNever = Gradient::kNever;
  registry.add("empty empty_strided empty_permuted zeros ones rand randn scalar_tensor", sized,
               kNever);
  registry.add("full", full, kNever);
  registry.add("randint", randint, kNever);
  registry.add("randperm", randperm, kNever);
  registry.add("eye", eye, kNever);
  registry.add("hann_window hamming_window blackman_window bartlett_window", window, kNever);
  registry.add("linspace logspace", linspace, kNever);
  registry.add("empty_like zeros_like ones_like full_like rand_like randn_like randint_like", like,
               kNever);
  registry.add("new_empty new_empty_strided new_zeros new_ones new_full", new_sized, kNever);
  registry.add("arange", arange, kNever);
  registry.add("to type_as", to, Gradient::kFromFirst);
  registry.add("_to_copy", like);
  registry.add("clone contiguous alias_copy lift_fresh_copy zero", like_first);
  registry.add("copy", copy);
  registry.add("fill", fill);
  registry.add("bernoulli uniform exponential random_ log_normal_ cauchy_ geometric_", like_first,
               Gradient::kFromFirst);
  registry.add("normal", normal);
  registry.add("resize resize_", resize, kNever);
  registry.add("multinomial", multinomial);
}

}  // namespace preshape::rules
