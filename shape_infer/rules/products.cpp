#include <utility>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

constexpr std::string_view kInnerSizes = "the sizes that it contracts to be equal";

Shape multiplied(Call& call, const Shape& left, const Shape& right) {
  call.set_work(2 *
                call.equal(left.back(), from_end(right, right.size() > 1 ? 2 : 1), kInnerSizes));
  Shape shape = broadcast(call, leading(left, 2), leading(right, 2));
  if (left.size() > 1) shape.push_back(from_end(left, 2));
  if (right.size() > 1) shape.push_back(right.back());
  return shape;
}

/// The product of the arguments at `first` and after it, which must have the given ranks.
Shape multiplied_exactly(Call& call, int first, size_t left_rank, size_t right_rank) {
  const Shape& left = ranked(call, first, left_rank, left_rank).shape;
  const Shape& right = ranked(call, first + 1, right_rank, right_rank).shape;
  if (left_rank == 3) call.equal(left[0], right[0], "equal batch sizes");
  return multiplied(call, left, right);
}

template <size_t kLeft, size_t kRight>
void product_of(Call& call) {
  call.give(multiplied_exactly(call, 0, kLeft, kRight),
            call.dtype("out_dtype", same_dtype(call, {0, 1})));
}

template <size_t kLeft, size_t kRight>
void added_product_of(Call& call) {
  Shape shape = multiplied_exactly(call, 1, kLeft, kRight);
  if (call.name() == "addbmm") shape = without(shape, 0);
  if (call.number("beta") != 0.0) require_expandable(call, call.tensor(0).shape, shape);
  const bool wider = call.has("out_dtype");
  call.give(std::move(shape), call.dtype("out_dtype", wider ? same_dtype(call, {1, 2})
                                                            : same_dtype(call, {0, 1, 2})));
}

void matmul(Call& call) {
  call.give(multiplied(call, ranked(call, 0, 1).shape, ranked(call, 1, 1).shape),
            same_dtype(call, {0, 1}));
}

void linear(Call& call) {
  Shape shape = ranked(call, 0, 1).shape;
  const Shape& weight = ranked(call, 1, 1, 2).shape;
  call.set_work(
      2 * call.equal(shape.back(), weight.back(), "the input's last size to equal the weight's"));
  shape.pop_back();
  if (weight.size() == 2) shape.push_back(weight[0]);
  if (call.has("bias")) require_expandable(call, call.tensor("bias").shape, shape);
  call.give(std::move(shape), same_dtype(call, {0, 1}));
}

void bilinear(Call& call) {
  const Shape& left = ranked(call, 0, 1).shape;
  const Shape& right = ranked(call, 1, 1).shape;
  const Shape& weight = ranked(call, 2, 3, 3).shape;
  require_shape(call, leading(left, 1), leading(right, 1), "equal batch sizes");
  require_shape(call, {left.back(), right.back()}, part(weight, 1), kInnerSizes);
  call.set_work(2 * weight[1] * weight[2]);
  call.give(concat(leading(left, 1), {weight[0]}), same_dtype(call, {0, 1, 2}));
}

void outer(Call& call) {
  const int first = call.name() == "addr" ? 1 : 0;
  const Shape shape = concat(ranked(call, first, 1, 1).shape, ranked(call, first + 1, 1, 1).shape);
  if (first == 1) require_expandable(call, call.tensor(0).shape, shape);
  call.give(shape, promote(call, call.tensor(0).dtype, result_type(call, {1, 2})));
}

void vecdot(Call& call) {
  const Shape shape = broadcast(call, call.tensor(0).shape, call.tensor(1).shape);
  const DType dtype = floating(call, call.tensor(0)).dtype;
  same_dtype(call, {0, 1});
  call.give(without(shape, call.dim("dim", shape.size(), -1)), dtype);
}

void kron(Call& call) {
  Shape shape = call.tensor(0).shape;
  Shape other = call.tensor(1).shape;
  if (shape.size() < other.size()) std::swap(shape, other);
  for (size_t i = 1; i <= other.size(); ++i) {
    shape[shape.size() - i] = from_end(shape, i) * from_end(other, i);
  }
  call.give(std::move(shape), promote(call, call.tensor(0).dtype, call.tensor(1).dtype));
}

const TensorType& square_matrices(Call& call) {
  const TensorType& self = floating(call, ranked(call, 0, 2));
  call.equal(from_end(self.shape, 2), self.shape.back(), "square matrices");
  call.set_work(self.shape.back());
  return self;
}

void matrix_function(Call& call) { call.give(square_matrices(call)); }

void solve_triangular(Call& call) {
  const Shape& matrix = square_matrices(call).shape;
  const Shape& sides = ranked(call, 1, 2).shape;
  call.equal(matrix.back(), from_end(sides, call.flag("left", true) ? 2 : 1), kInnerSizes);
  call.give(
      concat(broadcast(call, leading(matrix, 2), leading(sides, 2)), part(sides, sides.size() - 2)),
      call.tensor(0).dtype);
}

void cross(Call& call) {
  const Shape shape = broadcast(call, ranked(call, 0, 1).shape, ranked(call, 1, 1).shape);
  if (call.has("dim") || call.name() == "linalg_cross") {
    call.equal(shape[call.dim("dim", shape.size(), -1)], 3, "vectors of 3 elements");
  }
  call.give(shape, same_dtype(call, {0, 1}));
}

void grouped_mm(Call& call) {
  const TensorType& left = ranked(call, 0, 2, 3);
  const Shape& right = ranked(call, 1, 2, 3).shape;
  const bool ragged = left.shape.size() == 2 || right.size() == 2;
  call.check(ragged == call.has("offs"), "offsets if, and only if, an operand has 2 dimensions");
  call.set_work(2 * call.equal(left.shape.back(), from_end(right, 2), kInnerSizes));
  Expr groups = ragged ? ranked(call, "offs", 1, 1).shape[0] : right[0];
  for (const Shape* shape : {&left.shape, &right}) {
    if (shape->size() == 3)
      groups = call.equal(groups, shape->front(), "one matrix for each group");
  }
  const Shape matrix{from_end(left.shape, 2), right.back()};
  call.give(left.shape.size() == right.size() ? concat({groups}, matrix) : matrix,
            call.dtype("out_dtype", left.dtype));
}

}  // namespace

void add_products(Registry& registry) {
  registry.add("dot vdot", product_of<1, 1>);
  registry.add("mv", product_of<2, 1>);
  registry.add("mm", product_of<2, 2>);
  registry.add("bmm", product_of<3, 3>);
  registry.add("addmv", added_product_of<2, 1>);
  registry.add("addmm", added_product_of<2, 2>);
  registry.add("baddbmm addbmm", added_product_of<3, 3>);
  registry.add("matmul linalg_matmul", matmul);
  registry.add("linear", linear);
  registry.add("bilinear", bilinear);
  registry.add("outer ger addr", outer);
  registry.add("cross linalg_cross", cross);
  registry.add("linalg_vecdot", vecdot);
  registry.add("kron", kron);
  registry.add("linalg_inv linalg_cholesky linalg_matrix_exp matrix_exp", matrix_function);
  registry.add("linalg_solve_triangular", solve_triangular);
  registry.add("_grouped_mm", grouped_mm);
}

}  // namespace preshape::rules
