#include <algorithm>
#include <utility>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

/// `to`, with its -1 worked out, once it is known to have as many elements as `from`.
Shape reshaped(Call& call, Shape from, Shape to) {
  constexpr std::string_view kNeeds = "a shape with as many elements as the input";
  Expr* open = nullptr;
  Expr given = 1;
  for (Expr& size : to) {
    if (size.constant() == -1) {
      call.check(open == nullptr, "at most one size of -1");
      open = &size;
      continue;
    }
    // Symbolic sizes on both sides cancel, which keeps them out of divisions and conditions.
    const auto match = size.constant() ? from.end()
                                       : std::find_if(from.begin(), from.end(),
                                                      [&](const Expr& e) { return e.same(size); });
    if (match != from.end()) {
      from.erase(match);
    } else {
      call.at_most(0, size, "sizes that are not negative");
      given = given * size;
    }
  }
  const Expr total = product(from);
  if (open == nullptr) {
    call.equal(total, given, kNeeds);
    return to;
  }
  call.check(given.constant() != 0, "no size of 0 beside a size of -1");
  *open = call.simplify(floor_div(total, given));
  if (!(*open * given).same(total)) call.equal(mod(total, given), 0, kNeeds);
  return to;
}

void view_as_dtype(Call& call) {
  TensorType result = call.tensor(0);
  const DType dtype = call.dtype(1, result.dtype);
  if (dtype_bytes(dtype) != dtype_bytes(result.dtype)) {
    ranked(call, 0, 1);
    const Expr bytes = result.shape.back() * dtype_bytes(result.dtype);
    call.equal(mod(bytes, dtype_bytes(dtype)), 0, "a last size that holds whole elements");
    result.shape.back() = floor_div(bytes, dtype_bytes(dtype));
  }
  call.give_detached(result.shape, dtype);
}

void reshape(Call& call) {
  if (call.overload() == "dtype") return view_as_dtype(call);
  const TensorType& self = call.tensor(0);
  call.give(reshaped(call, self.shape, call.is_tensor(1) ? call.tensor(1).shape : call.sizes(1)),
            self.dtype);
}

void flatten(Call& call) {
  const TensorType& self = call.tensor(0);
  const size_t first = call.dim("start_dim", self.shape.size(), 0);
  const size_t last = call.dim("end_dim", self.shape.size(), -1);
  call.check(first <= last, "start_dim not to come after end_dim");
  Shape shape = part(self.shape, 0, first);
  shape.push_back(product(part(self.shape, first, last + 1)));
  call.give(concat(shape, part(self.shape, last + 1)), self.dtype);
}

void unflatten(Call& call) {
  const TensorType& self = ranked(call, 0, 1);
  const size_t dim = call.dim(1, self.shape.size());
  const Shape middle = reshaped(call, {self.shape[dim]}, call.sizes(2));
  call.check(!middle.empty(), "at least one size");
  call.give(concat(concat(part(self.shape, 0, dim), middle), part(self.shape, dim + 1)),
            self.dtype);
}

void expand(Call& call) {
  const TensorType& self = call.tensor(0);
  Shape shape = call.is_tensor(1) ? call.tensor(1).shape : call.sizes(1);
  call.check(shape.size() >= self.shape.size(), "a size for each of the input's dimensions");
  const size_t offset = shape.size() - self.shape.size();
  for (size_t i = offset; i < shape.size(); ++i) {
    if (shape[i].constant() == -1) shape[i] = self.shape[i - offset];
  }
  require_sizes(call, shape);
  require_expandable(call, self.shape, shape);
  call.give(std::move(shape), self.dtype);
}

void squeeze(Call& call) {
  const TensorType& self = call.tensor(0);
  const std::vector<bool> chosen = chosen_dims(call, 1, self.shape.size());
  Shape shape;
  for (size_t i = 0; i < self.shape.size(); ++i) {
    const bool asked = chosen[i] || !call.has(1);
    if (!asked || !call.is(self.shape[i], 1)) shape.push_back(self.shape[i]);
  }
  call.give(std::move(shape), self.dtype);
}

void unsqueeze(Call& call) {
  const TensorType& self = call.tensor(0);
  call.give(with_inserted(self.shape, call.dim(1, self.shape.size() + 1), 1), self.dtype);
}

void give_swapped(Call& call, int64_t first, int64_t second) {
  const TensorType& self = call.tensor(0);
  Shape shape = self.shape;
  const size_t left = call.wrap(first, shape.size());
  const size_t right = call.wrap(second, shape.size());
  if (left != right) std::swap(shape[left], shape[right]);
  call.give(std::move(shape), self.dtype);
}

void transpose(Call& call) { give_swapped(call, call.integer(1), call.integer(2)); }

void transpose_last(Call& call) {
  if (call.tensor(0).shape.empty()) return like_first(call);
  give_swapped(call, -2, -1);
}

void reverse(Call& call) {
  const TensorType& self = ranked(call, 0, 0, call.name() == "numpy_T" ? SIZE_MAX : 2);
  call.give({self.shape.rbegin(), self.shape.rend()}, self.dtype);
}

void permute(Call& call) {
  const TensorType& self = call.tensor(0);
  chosen_dims(call, 1, self.shape.size());
  const std::vector<int64_t> order = call.integers(1);
  call.check(order.size() == self.shape.size(), "each dimension to be named once");
  Shape shape;
  for (const int64_t dim : order) shape.push_back(self.shape[call.wrap(dim, order.size())]);
  call.give(std::move(shape), self.dtype);
}

void movedim(Call& call) {
  const TensorType& self = call.tensor(0);
  const size_t rank = self.shape.size();
  const std::vector<bool> moved = chosen_dims(call, 1, rank);
  const std::vector<bool> taken = chosen_dims(call, 2, rank);
  const std::vector<int64_t> from = call.integers(1);
  const std::vector<int64_t> to = call.integers(2);
  call.check(from.size() == to.size(), "as many destinations as sources");
  Shape shape = self.shape;
  for (size_t i = 0; i < from.size() && rank > 0; ++i) {
    shape[call.wrap(to[i], rank)] = self.shape[call.wrap(from[i], rank)];
  }
  for (size_t source = 0, place = 0; source < rank; ++source) {
    if (moved[source]) continue;
    while (taken[place]) ++place;
    shape[place++] = self.shape[source];
  }
  call.give(std::move(shape), self.dtype);
}

void diagonal(Call& call) {
  const TensorType& self = ranked(call, 0, 2);
  const bool last = call.name() == "linalg_diagonal";
  const size_t rows = call.dim("dim1", self.shape.size(), last ? -2 : 0);
  const size_t columns = call.dim("dim2", self.shape.size(), last ? -1 : 1);
  call.check(rows != columns, "two different dimensions");
  const Expr offset = call.size("offset", 0);
  const Expr length = min(self.shape[rows] + min(offset, 0), self.shape[columns] - max(offset, 0));
  Shape shape = without(without(self.shape, std::max(rows, columns)), std::min(rows, columns));
  call.give(concat(shape, {call.simplify(max(length, 0))}), self.dtype);
}

void unfold(Call& call) {
  TensorType result = call.tensor(0);
  const size_t dim = call.dim(1, result.shape.size());
  const Expr window = call.size(2);
  call.at_most(1, call.size(3), "a positive step");
  call.at_most(0, window, "a window that is not negative");
  call.at_most(window, size_at(result.shape, dim), "a window that fits the dimension");
  if (!result.shape.empty()) {
    result.shape[dim] = floor_div(result.shape[dim] - window, call.size(3)) + 1;
  }
  result.shape.push_back(window);
  call.give(result);
}

void as_strided(Call& call) {
  const Shape shape = call.sizes(1);
  require_sizes(call, shape);
  call.check(shape.size() == call.sizes(2).size(), "a stride for each size");
  call.give(shape, call.tensor(0).dtype);
}

void at_least(Call& call) {
  TensorType result = call.tensor(0);
  const size_t rank = call.name() == "atleast_1d" ? 1 : call.name() == "atleast_2d" ? 2 : 3;
  while (result.shape.size() < rank) {
    result.shape = with_inserted(result.shape, result.shape.size() == 2 ? 2 : 0, 1);
  }
  call.give(result);
}

void complex_part(Call& call) {
  const TensorType& self = call.tensor(0);
  call.check(call.name() == "real" || is_complex(self.dtype), "a complex tensor");
  const bool both = call.name().starts_with("view_as_real");
  call.give(both ? concat(self.shape, {2}) : self.shape, to_real(self.dtype));
}

void view_as_complex(Call& call) {
  const TensorType& self = floating(call, ranked(call, 0, 1));
  call.equal(self.shape.back(), 2, "a last size of 2");
  call.give(without(self.shape, self.shape.size() - 1), to_complex(self.dtype));
}

}  // namespace

void add_views(Registry& registry) {
  constexpr Gradient kView = Gradient::kView;
  registry.add("alias positive conj _conj _neg_view resolve_conj resolve_neg lift_fresh",
               like_first, kView);
  registry.add("detach detach_ detach_copy", like_first, Gradient::kNever);
  registry.add("view view_as reshape reshape_as _reshape_alias", reshape, kView);
  registry.add("view_copy _unsafe_view", reshape);
  registry.add("flatten ravel", flatten, kView);
  registry.add("unflatten", unflatten, kView);
  registry.add("expand expand_as broadcast_to", expand, kView);
  registry.add("expand_copy", expand);
  registry.add("squeeze squeeze_", squeeze, kView);
  registry.add("squeeze_copy", squeeze);
  registry.add("unsqueeze unsqueeze_", unsqueeze, kView);
  registry.add("unsqueeze_copy", unsqueeze);
  registry.add("transpose transpose_ swapaxes swapdims", transpose, kView);
  registry.add("transpose_copy", transpose);
  registry.add("mT mH adjoint", transpose_last, kView);
  registry.add("t t_ numpy_T matrix_H", reverse, kView);
  registry.add("t_copy", reverse);
  registry.add("permute", permute, kView);
  registry.add("permute_copy", permute);
  registry.add("movedim moveaxis", movedim, kView);
  registry.add("diagonal linalg_diagonal", diagonal, kView);
  registry.add("diagonal_copy", diagonal);
  registry.add("unfold", unfold, kView);
  registry.add("unfold_copy", unfold);
  registry.add("as_strided as_strided_", as_strided, kView);
  registry.add("as_strided_copy", as_strided);
  registry.add("atleast_1d atleast_2d atleast_3d", at_least, kView);
  registry.add("real imag view_as_real", complex_part, kView);
  registry.add("view_as_complex", view_as_complex, kView);
}

}  // namespace preshape::rules
