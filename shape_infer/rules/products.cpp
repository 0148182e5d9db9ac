#include <algorithm>
#include <cctype>
#include <map>
#include <utility>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

constexpr std::string_view kInnerSizes = "the sizes that it contracts to be equal";

Shape leading(const Shape& shape, size_t trailing) {
  return part(shape, 0, shape.size() - std::min(trailing, shape.size()));
}

const Expr& from_end(const Shape& shape, size_t count) { return shape[shape.size() - count]; }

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
  call.give(shape, result_type(call, {0, 1, 2}));
}

void cross(Call& call) {
  const Shape shape = broadcast(call, ranked(call, 0, 1).shape, ranked(call, 1, 1).shape);
  if (call.has("dim") || call.name() == "linalg_cross") {
    call.equal(shape[call.dim("dim", shape.size(), -1)], 3, "vectors of 3 elements");
  }
  call.give(shape, same_dtype(call, {0, 1}));
}

void tensordot(Call& call) {
  const Shape& left = call.tensor(0).shape;
  const Shape& right = call.tensor(1).shape;
  const std::vector<int64_t> left_dims = call.integers(2);
  const std::vector<int64_t> right_dims = call.integers(3);
  call.check(left_dims.size() == right_dims.size(), "as many dimensions of each tensor");
  Expr work = 2;
  for (size_t i = 0; i < left_dims.size(); ++i) {
    work = work * broadcast(call, size_at(left, call.wrap(left_dims[i], left.size())),
                            size_at(right, call.wrap(right_dims[i], right.size())));
  }
  Shape shape;
  for (const int side : {0, 1}) {
    const Shape& sizes = side == 0 ? left : right;
    const std::vector<bool> contracted = chosen_dims(call, side + 2, sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (!contracted[i]) shape.push_back(sizes[i]);
    }
  }
  call.set_work(work);
  call.give(std::move(shape), same_dtype(call, {0, 1}));
}

void einsum(Call& call) {
  constexpr std::string_view kNeeds = "an equation that fits its operands";
  std::string equation(call.text(0));
  std::erase(equation, ' ');
  for (size_t at = 0; (at = equation.find("...", at)) != std::string::npos; ++at) {
    equation.replace(at, 3, ".");
  }
  const size_t arrow = equation.find("->");
  const std::string terms = equation.substr(0, arrow) + ',';
  const std::vector<const TensorType*> operands = call.tensors(1);
  call.check(std::cmp_equal(std::count(terms.begin(), terms.end(), ','), operands.size()), kNeeds);

  std::map<char, Expr> sizes;
  Shape ellipsis;
  DType dtype = operands[0]->dtype;
  size_t start = 0;
  for (const TensorType* operand : operands) {
    const std::string term = terms.substr(start, terms.find(',', start) - start);
    start += term.size() + 1;
    const Shape& shape = operand->shape;
    const auto dots = std::count(term.begin(), term.end(), '.');
    call.check(
        dots == 0 ? term.size() == shape.size() : dots == 1 && term.size() <= shape.size() + 1,
        kNeeds);
    size_t dim = 0;
    for (const char label : term) {
      if (label == '.') {
        const size_t end = dim + shape.size() + 1 - term.size();
        ellipsis = broadcast(call, ellipsis, part(shape, dim, end));
        dim = end;
        continue;
      }
      call.check(std::isalpha(static_cast<unsigned char>(label)) != 0, kNeeds);
      Expr& size = sizes.try_emplace(label, 1).first->second;
      size = broadcast(call, size, shape[dim++]);
    }
    dtype = promote(call, dtype, operand->dtype);
  }

  std::string output = arrow == std::string::npos ? "." : equation.substr(arrow + 2);
  for (const auto& [label, size] : sizes) {
    if (arrow == std::string::npos && std::count(terms.begin(), terms.end(), label) == 1) {
      output += label;
    }
  }
  Shape shape;
  for (const char label : output) {
    call.check(label == '.' || sizes.contains(label), kNeeds);
    shape = concat(shape, label == '.' ? ellipsis : Shape{sizes[label]});
    sizes.erase(label);
  }
  Expr work = 2;
  for (const auto& [label, size] : sizes) work = work * size;
  call.set_work(work);
  // Only a matrix product keeps a small integer dtype, and only it is autocast on the CPU.
  const bool one_product =
      operands.size() == 2 && work.constant() != 2 &&
      std::all_of(sizes.begin(), sizes.end(), [&](const auto& entry) {
        const size_t comma = terms.find(',');
        return terms.find(entry.first) < comma && terms.rfind(entry.first) > comma;
      });
  if (!one_product && !sizes.empty() && is_integral(dtype) && dtype != DType::kInt64) {
    Call::refuse("its dtype depends on the order of its sums");
  }
  if (!one_product && operands[0]->device == "cpu" && call.is_autocast()) {
    if (operands.size() > 1 && !sizes.empty())
      Call::refuse("its dtype depends on the order of its sums");
    call.set_autocast({}, dtype);
    return einsum(call);
  }
  call.give(std::move(shape), dtype);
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

void attention(Call& call) {
  const Shape& query = ranked(call, 0, 2).shape;
  Shape key = ranked(call, 1, 2).shape;
  Shape value = ranked(call, 2, 2).shape;
  call.equal(query.back(), key.back(), "queries and keys of one width");
  const Expr length = call.equal(from_end(key, 2), from_end(value, 2), "a value for each key");
  if (call.flag("enable_gqa")) {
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
  call.give(std::move(shape), same_dtype(call, {0, 1, 2}));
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
  registry.add("tensordot", tensordot);
  registry.add("einsum", einsum);
  registry.add("_grouped_mm", grouped_mm);
  registry.add("scaled_dot_product_attention", attention);
}

}  // namespace preshape::rules
