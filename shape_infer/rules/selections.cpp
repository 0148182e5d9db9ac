#include <algorithm>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void nonzero(Call& call) {
  const Expr count = call.has("size") ? call.size("size") : call.from_data(0, {.min = 0});
  const auto rank = static_cast<int64_t>(call.tensor(0).shape.size());
  if (call.name() != "nonzero_numpy") return call.give({count, rank}, DType::kInt64);
  for (int64_t i = 0; i < std::max<int64_t>(rank, 1); ++i) call.give({count}, DType::kInt64);
}

void masked_select(Call& call) {
  call.check(call.tensor(1).dtype == DType::kBool, "a boolean mask");
  broadcast(call, call.tensor(0).shape, call.tensor(1).shape);
  call.give({call.from_data(0, {.min = 0})}, call.tensor(0).dtype);
}

void bincount(Call& call) {
  call.check(is_integral(ranked(call, 0, 1, 1).dtype), "an integer tensor");
  DType dtype = DType::kInt64;
  if (call.has("weights")) {
    dtype = call.tensor("weights").dtype == DType::kFloat32 ? DType::kFloat32 : DType::kFloat64;
  }
  call.give({call.from_data(0, {.min = 0})}, dtype);
}

void unique(Call& call) {
  TensorType values = call.tensor(0);
  const bool along = call.has("dim");
  if (along) refuse_if_empty(ranked(call, 0, 1));
  if (call.name() == "unique_consecutive") refuse_if_empty(values);
  const size_t dim = call.dim("dim", values.shape.size(), 0);
  const Shape inverse = along ? Shape{values.shape[dim]} : values.shape;
  const Expr count = call.from_data(dim, {.min = 0});
  if (!along) values.shape = {count};
  values.shape[dim] = count;
  call.give(values);
  // What the kernels put in a result that was not asked for varies.
  for (const auto& [key, shape] :
       {std::pair{"return_inverse", inverse}, {"return_counts", {count}}}) {
    if (call.flag(key)) {
      call.give(shape, DType::kInt64);
    } else {
      call.give_scalar(Unknown{"torch.unique was not asked for it"});
    }
  }
}

}  // namespace

void add_selections(Registry& registry) {
  registry.add("nonzero nonzero_static nonzero_numpy argwhere", nonzero);
  registry.add("masked_select", masked_select);
  registry.add("bincount", bincount);
  registry.add("_unique2 unique_dim unique_consecutive", unique);
}

}  // namespace preshape::rules
