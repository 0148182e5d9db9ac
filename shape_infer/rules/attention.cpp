#include <algorithm>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void attention(Call& call) {
  const Shape& query = ranked(call, 0, 2).shape;
  Shape key = ranked(call, 1, 2).shape;
  Shape value = ranked(call, 2, 2).shape;
  call.equal(query.back(), key.back(), "queries and keys of one width");
  const Expr length = call.equal(from_end(key, 2), from_end(value, 2), "a value for each key");
  const bool kernel = call.name().starts_with('_');
  if (kernel || call.flag("enable_gqa")) {
    call.check(std::min({query.size(), key.size(), value.size()}) >= 3, "a dimension for heads");
    for (Shape* shape : {&key, &value}) {
      Expr& heads = (*shape)[shape->size() - 3];
      call.equal(mod(from_end(query, 3), heads), 0, "key and value heads that divide the query's");
      heads = 1;
    }
  }
  Shape shape =
      broadcast(call, broadcast(call, leading(query, 2), leading(key, 2)), leading(value, 2));
  shape.push_back(from_end(query, 2));
  if (call.has("attn_mask")) {
    require_expandable(call, call.tensor("attn_mask").shape, concat(shape, {length}));
  }
  shape.push_back(value.back());
  call.set_work(4 * length);
  const DType dtype = same_dtype(call, {0, 1, 2});
  call.give(shape, dtype);
  if (kernel) call.give_detached(leading(shape, 1), promote(call, dtype, DType::kFloat32));
}

void multi_head_attention(Call& call) {
  const TensorType& query = ranked(call, 0, 3, 3);
  call.equal(query.shape[2], call.size("embed_dim"), "a last size of embed_dim");
  call.set_work(8 * query.shape[2] + 4 * query.shape[1]);
  call.give(query);
  if (!call.flag("need_weights", true)) {
    return call.give_scalar(Unknown{"attention weights were not asked for"});
  }
  const Shape weights{query.shape[0], query.shape[1], query.shape[1]};
  const bool averaged = call.flag("average_attn_weights", true);
  call.give(averaged ? weights : with_inserted(weights, 1, call.size("num_head")), query.dtype);
}

}  // namespace

void add_attention(Registry& registry) {
  registry.add("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu",
               attention);
  registry.add("_native_multi_head_attention", multi_head_attention);
}

}  // namespace preshape::rules
