#include <algorithm>
#include <utility>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void indices(Call& call, TensorType&& tensor) = delete;

/// Returns `tensor` once it is checked.
const TensorType& indices(Call& call, const TensorType& tensor) {
  call.check(tensor.dtype == DType::kInt64 || tensor.dtype == DType::kInt32,
             "indices of dtype int64 or int32");
  return tensor;
}

Shape sliced(Call& call) {
  Shape shape = ranked(call, 0, 1).shape;
  Expr& size = shape[call.dim("dim", shape.size(), 0)];
  const Expr step = call.size("step", 1);
  call.at_most(1, step, "a positive step");
  const Expr start = clamp_index(call, call.size("start", 0), size);
  const Expr end = call.has("end") ? clamp_index(call, call.size("end"), size) : size;
  const Expr span = start.constant() == 0 ? end : call.simplify(max(end - start, 0));
  size = step.constant() == 1 ? span : call.simplify(floor_div(span - 1, step) + 1);
  return shape;
}

Shape selected(Call& call) {
  const Shape& shape = ranked(call, 0, 1).shape;
  const size_t dim = call.dim("dim", shape.size());
  const Expr index = call.size("index");
  call.at_most(index + 1, shape[dim], "an index within the dimension");
  call.at_most(-index, shape[dim], "an index within the dimension");
  return without(shape, dim);
}

void slice(Call& call) { call.give(sliced(call), call.tensor(0).dtype); }

void select(Call& call) { call.give(selected(call), call.tensor(0).dtype); }

void scatter_into_view(Call& call) {
  require_shape(call, call.name() == "slice_scatter" ? sliced(call) : selected(call),
                call.tensor(1).shape, "a source of the shape that it replaces");
  like_first(call);
}

void narrow(Call& call) {
  TensorType result = ranked(call, 0, 1);
  Expr& size = result.shape[call.dim(1, result.shape.size())];
  const Expr length = call.size(3);
  call.at_most(0, length, "a length that is not negative");
  if (!call.is_tensor(2) && !call.depends_on_data(call.size(2))) {
    const Expr start = call.less(call.size(2), 0) ? call.size(2) + size : call.size(2);
    call.at_most(0, start, "a range within the dimension");
    call.at_most(start + length, size, "a range within the dimension");
  }
  size = length;
  call.give(result);
}

/// The shape of self[indices], by NumPy's rules for advanced indexing.
Shape indexed(Call& call) {
  const Shape& shape = call.tensor(0).shape;
  Shape kept;
  Shape picked;
  std::optional<size_t> place;
  size_t dim = 0;
  bool masked = false;
  for (const TensorType* index : call.tensors(1, true)) {
    const bool mask = index != nullptr && index->dtype <= DType::kUInt8;
    const size_t width = mask ? index->shape.size() : 1;
    call.check(dim + width <= shape.size(), "no more indices than dimensions");
    if (index == nullptr) {
      kept.push_back(shape[dim]);
    } else {
      // The picked dimensions stay in place if the indices are adjacent, and otherwise come first.
      place = !place || *place == kept.size() ? kept.size() : 0;
      if (mask) {
        require_shape(call, index->shape, part(shape, dim, dim + width),
                      "a mask of the shape that it indexes");
        masked = true;
      } else {
        picked = broadcast(call, picked, indices(call, *index).shape);
      }
    }
    dim += width;
  }
  if (masked) {
    const size_t last = *place + std::max<size_t>(picked.size(), 1) - 1;
    picked = broadcast(call, picked, Shape{call.from_data(last, {.min = 0})});
  }
  const size_t at = place.value_or(0);
  return concat(concat(concat(part(kept, 0, at), picked), part(kept, at)), part(shape, dim));
}

void index(Call& call) { call.give(indexed(call), call.tensor(0).dtype); }

void index_put(Call& call) {
  const Shape target = indexed(call);
  Shape values = call.tensor(2).shape;
  while (values.size() > target.size() && call.is(values[0], 1)) values = without(values, 0);
  require_expandable(call, values, target);
  if (!values.empty()) same_dtype(call, {0, 2});
  like_first(call);
}

void index_select(Call& call) {
  TensorType result = call.tensor(0);
  const size_t dim = call.dim(1, result.shape.size());
  const Expr count = product(indices(call, ranked(call, 2, 0, 1)).shape);
  if (!result.shape.empty()) result.shape[dim] = count;
  call.give(result);
}

void index_write(Call& call) {
  const Shape& shape = call.tensor(0).shape;
  const size_t dim = call.dim(1, shape.size());
  const Expr count = product(indices(call, ranked(call, 2, 0, 1)).shape);
  if (call.name() != "index_fill") {
    const Shape& source = call.tensor(3).shape;
    same_dtype(call, {0, 3});
    call.equal(size_at(source, dim), count, "an index for each slice of the source");
    require_shape(call, without(source, dim), without(shape, dim),
                  "equal sizes in the other dimensions");
  }
  like_first(call);
}

/// Checks the index of gather or scatter against `within`, in all dimensions but `skipped`.
void require_index_fits(Call& call, const Shape& within, size_t skipped) {
  const Shape& index = call.tensor(2).shape;
  if (product(index).constant() == 0) return;
  indices(call, call.tensor(2));
  call.check(std::max<size_t>(index.size(), 1) == std::max<size_t>(within.size(), 1),
             "an index with as many dimensions as the input");
  for (size_t i = 0; i < index.size(); ++i) {
    if (i != skipped)
      call.at_most(index[i], size_at(within, i), "an index no larger than the input");
  }
}

void gather(Call& call) {
  const TensorType& self = call.tensor(0);
  require_index_fits(call, self.shape, call.dim(1, self.shape.size()));
  call.give(call.tensor(2).shape, self.dtype);
}

void scatter(Call& call) {
  const TensorType& self = call.tensor(0);
  require_index_fits(call, self.shape, call.dim(1, self.shape.size()));
  if (call.is_tensor(3)) {
    same_dtype(call, {0, 3});
    require_index_fits(call, call.tensor(3).shape, SIZE_MAX);
  }
  like_first(call);
}

void take(Call& call) { call.give(indices(call, call.tensor(1)).shape, call.tensor(0).dtype); }

void take_along_dim(Call& call) {
  const TensorType& self = call.tensor(0);
  const Shape& index = indices(call, call.tensor(1)).shape;
  if (!call.has("dim")) return call.give({product(index)}, self.dtype);
  call.check(index.size() == self.shape.size(), "an index with as many dimensions as the input");
  Shape others = self.shape;
  if (!others.empty()) others[call.dim("dim", others.size())] = 1;
  call.give(broadcast(call, others, index), self.dtype);
}

void embedding(Call& call) {
  const TensorType& weight = ranked(call, 0, 2, 2);
  call.give(concat(indices(call, call.tensor(1)).shape, {weight.shape[1]}), weight.dtype);
}

void embedding_bag(Call& call) {
  const TensorType& weight = ranked(call, 0, 2, 2);
  indices(call, ranked(call, 1, 1, 2));
  const Expr offsets = indices(call, ranked(call, 2, 1, 1)).shape[0];
  call.give({offsets - (call.flag("include_last_offset") ? 1 : 0), weight.shape[1]}, weight.dtype);
  for (int i = 0; i < 3; ++i)
    call.give_scalar(Unknown{"embedding_bag's bookkeeping varies by device"});
}

void one_hot(Call& call) {
  const Shape& shape = indices(call, call.tensor(0)).shape;
  const Expr classes = call.size("num_classes", -1);
  const bool from_data = classes.constant() == -1;
  call.give(concat(shape, {from_data ? call.from_data(shape.size(), {.min = 1}) : classes}),
            DType::kInt64);
}

void triangle(Call& call) { call.give(ranked(call, 0, 2)); }

void diag_embed(Call& call) {
  const TensorType& self = ranked(call, 0, 1);
  const size_t rows = call.dim("dim1", self.shape.size() + 1, -2);
  const size_t columns = call.dim("dim2", self.shape.size() + 1, -1);
  call.check(rows != columns, "two different dimensions");
  const Expr offset = call.size("offset", 0);
  const Expr side = self.shape.back() + max(offset, -offset);
  const Shape batch = without(self.shape, self.shape.size() - 1);
  call.give(with_inserted(with_inserted(batch, std::min(rows, columns), side),
                          std::max(rows, columns), side),
            self.dtype);
}

void diag(Call& call) {
  const TensorType& self = ranked(call, 0, 1, 2);
  const Expr offset = call.size("diagonal", 0);
  const Expr side = self.shape[0] + max(offset, -offset);
  if (self.shape.size() == 1) return call.give({side, side}, self.dtype);
  const Expr length = min(self.shape[0] + min(offset, 0), self.shape[1] - max(offset, 0));
  call.give({call.simplify(max(length, 0))}, self.dtype);
}

}  // namespace

void add_indexing(Registry& registry) {
  registry.add("slice", slice, Gradient::kView);
  registry.add("slice_copy", slice);
  registry.add("select", select, Gradient::kView);
  registry.add("select_copy", select);
  registry.add("narrow", narrow, Gradient::kView);
  registry.add("narrow_copy", narrow);
  registry.add("slice_scatter select_scatter", scatter_into_view);
  registry.add("diagonal_scatter as_strided_scatter put fill_diagonal_ embedding_renorm_",
               like_first);
  registry.add("index _unsafe_index", index);
  registry.add("index_put _unsafe_index_put _index_put_impl", index_put);
  registry.add("index_select", index_select);
  registry.add("index_add index_copy index_reduce index_fill", index_write);
  registry.add("gather", gather);
  registry.add("scatter scatter_add scatter_reduce", scatter);
  registry.add("take", take);
  registry.add("take_along_dim", take_along_dim);
  registry.add("embedding", embedding);
  registry.add("embedding_bag _embedding_bag", embedding_bag);
  registry.add("one_hot", one_hot);
  registry.add("tril triu", triangle);
  registry.add("diag_embed", diag_embed);
  registry.add("diag", diag);
}

}  // namespace preshape::rules
