#include <algorithm>
#include <utility>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void give_joined(Call& call, const std::vector<const TensorType*>& tensors, int64_t along) {
  call.check(!tensors.empty(), "at least one tensor");
  DType dtype = tensors[0]->dtype;
  std::optional<Shape> shape;
  for (const TensorType* tensor : tensors) {
    dtype = promote(call, dtype, tensor->dtype);
    call.check(!tensor->shape.empty(), "tensors of at least one dimension");
    // PyTorch skips a tensor of shape [0], whatever the others look like.
    if (tensor->shape.size() == 1 && tensor->shape[0].constant() == 0) continue;
    if (!shape) {
      shape = tensor->shape;
      call.wrap(along, shape->size());
      continue;
    }
    call.check(tensor->shape.size() == shape->size(), "tensors with as many dimensions each");
    const size_t dim = call.wrap(along, shape->size());
    for (size_t i = 0; i < shape->size(); ++i) {
      Expr& size = (*shape)[i];
      size = i == dim ? size + tensor->shape[i]
                      : call.equal(size, tensor->shape[i], "equal sizes in the other dimensions");
    }
  }
  call.give(shape.value_or(Shape{0}), dtype);
}

void concatenate(Call& call) { give_joined(call, call.tensors(0), call.integer("dim", 0)); }

void stack(Call& call) {
  const std::vector<const TensorType*> tensors = call.tensors(0);
  call.check(!tensors.empty(), "at least one tensor");
  TensorType result = *tensors[0];
  for (const TensorType* tensor : tensors) {
    require_shape(call, result.shape, tensor->shape, "tensors of one shape");
    result.dtype = promote(call, result.dtype, tensor->dtype);
  }
  const size_t dim = call.dim("dim", result.shape.size() + 1, 0);
  call.give(with_inserted(result.shape, dim, static_cast<int64_t>(tensors.size())), result.dtype);
}

void stack_along_axis(Call& call) {
  const bool by_column = call.name() == "column_stack";
  const size_t rank = call.name() == "hstack" ? 1 : call.name() == "dstack" ? 3 : 2;
  std::forward_list<TensorType> raised;
  std::vector<const TensorType*> tensors = call.tensors(0);
  for (const TensorType*& tensor : tensors) {
    Shape& shape = raised.emplace_front(*tensor).shape;
    while (shape.size() < rank)
      shape = with_inserted(shape, by_column || shape.size() == 2 ? 2 : 0, 1);
    tensor = &raised.front();
  }
  call.check(!tensors.empty(), "at least one tensor");
  const bool across = by_column || (rank == 1 && tensors[0]->shape.size() > 1);
  give_joined(call, tensors, across ? 1 : rank == 3 ? 2 : 0);
}

void give_piece(Call& call, size_t dim, const Expr& size) {
  const TensorType& self = call.tensor(0);
  Shape shape = self.shape;
  shape[dim] = call.simplify(size);
  call.give(std::move(shape), self.dtype);
}

void give_even_pieces(Call& call, size_t dim, const Expr& each) {
  const Expr total = call.tensor(0).shape[dim];
  const auto count =
      static_cast<int64_t>(call.pieces(call.simplify(max(ceil_div(total, each), 1))));
  for (int64_t i = 1; i <= count; ++i) {
    give_piece(call, dim, i < count ? each : total - each * (count - 1));
  }
}

void split(Call& call) {
  const Shape& shape = ranked(call, 0, 1).shape;
  const size_t dim = call.dim("dim", shape.size(), 0);
  if (!call.is_list(1)) {
    if (shape[dim].constant() == 0) return like_first(call);
    call.at_most(1, call.size(1), "a positive size to split into");
    return give_even_pieces(call, dim, call.size(1));
  }
  Expr total = 0;
  for (const Expr& size : call.sizes(1)) {
    call.at_most(0, size, "sizes that are not negative");
    total = total + size;
    give_piece(call, dim, size);
  }
  call.equal(total, shape[dim], "sizes that add up to the dimension's");
}

void chunk(Call& call) {
  const Shape& shape = ranked(call, 0, 1).shape;
  const size_t dim = call.dim("dim", shape.size(), 0);
  const int64_t chunks = call.integer(1);
  call.check(chunks > 0, "a positive number of chunks");
  const Expr each = call.simplify(ceil_div(shape[dim], chunks));
  if (!(each * chunks).same(shape[dim])) return give_even_pieces(call, dim, each);
  for (size_t i = call.pieces(chunks); i > 0; --i) give_piece(call, dim, each);
}

void tensor_split(Call& call) {
  const Shape& shape = ranked(call, 0, 1).shape;
  const size_t dim = call.dim("dim", shape.size(), 0);
  const Expr& total = shape[dim];
  if (!call.is_list(1)) {
    call.at_most(1, call.size(1), "a positive number of sections");
    const auto count = static_cast<int64_t>(call.pieces(call.size(1)));
    for (int64_t i = 0; i < count; ++i) give_piece(call, dim, ceil_div(total - i, count));
    return;
  }
  Expr start = 0;
  for (const Expr& index : concat(call.sizes(1), {total})) {
    const Expr end = clamp_index(call, index, total);
    give_piece(call, dim, max(end - start, 0));
    start = end;
  }
}

void unbind(Call& call) {
  const TensorType& self = ranked(call, 0, 1);
  const size_t dim = call.dim("dim", self.shape.size(), 0);
  for (size_t i = call.pieces(self.shape[dim]); i > 0; --i) {
    call.give(without(self.shape, dim), self.dtype);
  }
}

void repeat(Call& call) {
  const TensorType& self = call.tensor(0);
  Shape shape = call.sizes(1);
  require_sizes(call, shape);
  while (call.name() == "tile" && shape.size() < self.shape.size()) {
    shape = with_inserted(shape, 0, 1);
  }
  call.check(shape.size() >= self.shape.size(), "a count for each of the input's dimensions");
  const size_t offset = shape.size() - self.shape.size();
  for (size_t i = offset; i < shape.size(); ++i) shape[i] = shape[i] * self.shape[i - offset];
  call.give(std::move(shape), self.dtype);
}

void repeat_interleave(Call& call) {
  TensorType result = call.tensor(0);
  if (!call.has("dim")) result.shape = {product(result.shape)};
  call.check(!result.shape.empty(), "a tensor of at least one dimension");
  const size_t dim = call.dim("dim", result.shape.size(), 0);
  if (!call.is_tensor("repeats")) {
    call.at_most(0, call.size("repeats"), "a count that is not negative");
    result.shape[dim] = result.shape[dim] * call.size("repeats");
  } else {
    result.shape[dim] =
        call.has("output_size") ? call.size("output_size") : call.from_data(dim, {.min = 0});
  }
  call.give(result);
}

void broadcast_tensors(Call& call) {
  const std::vector<const TensorType*> tensors = call.tensors(0);
  const bool grid = call.name() == "meshgrid";
  Shape shape;
  for (const TensorType* tensor : tensors) {
    call.check(!grid || tensor->shape.size() <= 1, "tensors of at most one dimension");
    shape = grid ? concat(shape, {product(tensor->shape)}) : broadcast(call, shape, tensor->shape);
  }
  if (call.text("indexing") == "xy" && shape.size() > 1) std::swap(shape[0], shape[1]);
  for (const TensorType* tensor : tensors) {
    if (tensor->requires_grad) {
      call.give(shape, tensor->dtype);
    } else {
      call.give_detached(shape, tensor->dtype);
    }
  }
}

void flip(Call& call) {
  chosen_dims(call, "dims", call.tensor(0).shape.size());
  call.give(ranked(call, 0, call.name() == "fliplr" ? 2 : call.name() == "flipud" ? 1 : 0));
}

void roll(Call& call) {
  const std::vector<int64_t> dims = call.integers("dims");
  call.check(call.sizes(1).size() == std::max<size_t>(dims.size(), 1),
             "a shift for each dimension");
  like_first(call);
}

void rot90(Call& call) {
  TensorType result = ranked(call, 0, 2);
  const size_t rank = result.shape.size();
  chosen_dims(call, "dims", rank);
  const std::vector<int64_t> dims =
      call.has("dims") ? call.integers("dims") : std::vector<int64_t>{0, 1};
  call.check(dims.size() == 2, "two dimensions to rotate in");
  if (call.integer("k", 1) % 2 != 0) {
    std::swap(result.shape[call.wrap(dims[0], rank)], result.shape[call.wrap(dims[1], rank)]);
  }
  call.give(result);
}

}  // namespace

void add_joins(Registry& registry) {
  registry.add("cat concat concatenate", concatenate);
  registry.add("stack", stack);
  registry.add("hstack vstack row_stack dstack column_stack", stack_along_axis);
  registry.add("split split_with_sizes", split, Gradient::kView);
  registry.add("split_copy split_with_sizes_copy unsafe_split unsafe_split_with_sizes", split);
  registry.add("chunk", chunk, Gradient::kView);
  registry.add("unsafe_chunk", chunk);
  registry.add("tensor_split", tensor_split, Gradient::kView);
  registry.add("unbind", unbind, Gradient::kView);
  registry.add("unbind_copy", unbind);
  registry.add("repeat tile", repeat);
  registry.add("repeat_interleave", repeat_interleave);
  registry.add("broadcast_tensors meshgrid", broadcast_tensors, Gradient::kByRule);
  registry.add("flip fliplr flipud", flip);
  registry.add("roll", roll);
  registry.add("rot90", rot90);
}

}  // namespace preshape::rules
