#include <algorithm>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

enum class Empty { kAllowed, kRejected };

/// Reduces the dimensions that "dim" names, or all of them if it names none.
Shape reduced(Call& call, Empty empty = Empty::kAllowed) {
  const Shape& shape = call.tensor(0).shape;
  const std::vector<bool> chosen = chosen_dims(call, "dim", shape.size());
  const bool all = std::find(chosen.begin(), chosen.end(), true) == chosen.end();
  const bool keep = call.flag("keepdim");
  Shape result;
  Expr work = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (all || chosen[i]) {
      if (empty == Empty::kRejected) call.at_most(1, shape[i], "elements to reduce");
      if (keep) result.emplace_back(1);
      work = work * shape[i];
    } else {
      result.push_back(shape[i]);
    }
  }
  call.set_work(work);
  return result;
}

/// Reduces one dimension, which is the last unless "dim" says otherwise.
Shape reduced_along(Call& call) {
  Shape shape = call.tensor(0).shape;
  const size_t dim = call.dim("dim", shape.size(), -1);
  if (shape.empty()) return shape;
  call.at_most(1, shape[dim], "elements to reduce");
  call.set_work(shape[dim]);
  shape[dim] = 1;
  return call.flag("keepdim") ? shape : without(shape, dim);
}

DType accumulated(Call& call) {
  const DType dtype = call.tensor(0).dtype;
  return call.dtype("dtype", is_integral(dtype) && !call.in_place() ? DType::kInt64 : dtype);
}

void give_with_indices(Call& call, const Shape& shape) {
  call.give(shape, call.tensor(0).dtype);
  call.give(shape, DType::kInt64);
}

void sum(Call& call) { call.give(reduced(call), accumulated(call)); }

void mean(Call& call) {
  call.check(!is_integral(accumulated(call)), "a floating-point tensor or dtype");
  sum(call);
}

void extreme(Call& call) { call.give(reduced(call, Empty::kRejected), call.tensor(0).dtype); }

void both_extremes(Call& call) {
  extreme(call);
  extreme(call);
}

void pick(Call& call) { give_with_indices(call, reduced_along(call)); }

void min_max(Call& call) {
  if (call.has("dim")) return pick(call);
  if (!call.has("other")) return extreme(call);
  call.give(broadcast(call, call.tensor(0).shape, call.tensor(1).shape), result_type(call, {0, 1}));
}

void median(Call& call) {
  if (call.has("dim")) return pick(call);
  call.give({}, call.tensor(0).dtype);
}

void position(Call& call) { call.give(reduced(call, Empty::kRejected), DType::kInt64); }

void count_nonzero(Call& call) { call.give(reduced(call), DType::kInt64); }

void any_all(Call& call) {
  const TensorType& self = call.tensor(0);
  // Alone among reductions, these take an empty list to mean no dimension.
  const bool none = call.is_list("dim") && call.sizes("dim").empty();
  call.give(none ? self.shape : reduced(call),
            self.dtype == DType::kUInt8 ? DType::kUInt8 : DType::kBool);
}

void deviation(Call& call) {
  const DType dtype = floating(call, call.tensor(0)).dtype;
  call.give(reduced(call), to_real(dtype));
  if (call.name().ends_with("_mean")) call.give(reduced(call), dtype);
}

void logsumexp(Call& call) { call.give(reduced(call), to_floating(call.tensor(0).dtype)); }

void norm(Call& call) {
  if (call.name() == "linalg_norm") refuse_if_empty(call.tensor(0));
  call.give(reduced(call), to_real(call.dtype("dtype", floating(call, call.tensor(0)).dtype)));
}

void trace(Call& call) {
  ranked(call, 0, 2, 2);
  call.give({}, accumulated(call));
}

/// The first argument, once the dimension that it is scanned along has been checked.
const TensorType& scanned(Call& call) {
  const TensorType& self = call.tensor(0);
  call.dim("dim", self.shape.size(), -1);
  return self;
}

void cumulative(Call& call) { call.give(scanned(call).shape, accumulated(call)); }

void softmax(Call& call) {
  const TensorType& self = scanned(call);
  const DType dtype =
      call.dtype("dtype", call.flag("half_to_float") ? DType::kFloat32 : self.dtype);
  const TensorType result{self.shape, dtype};
  call.give(floating(call, result));
}

void sort(Call& call) { give_with_indices(call, scanned(call).shape); }

void argsort(Call& call) { call.give(scanned(call).shape, DType::kInt64); }

void topk(Call& call) {
  Shape shape = call.tensor(0).shape;
  const size_t dim = call.dim("dim", shape.size(), -1);
  const Expr count = call.size(1);
  call.at_most(0, count, "k not to be negative");
  call.at_most(count, size_at(shape, dim), "k to be at most the dimension's size");
  if (!shape.empty()) shape[dim] = count;
  give_with_indices(call, shape);
}

void search(Call& call) {
  const bool sequence_first = call.name() == "searchsorted";
  const Shape& sequence = ranked(call, sequence_first ? 0 : 1, 1).shape;
  const Shape& values = *call.operand(sequence_first ? 1 : 0).shape;
  if (sequence.size() > 1) {
    call.check(sequence_first, "boundaries of one dimension");
    require_shape(call, part(sequence, 0, sequence.size() - 1), part(values, 0, values.size() - 1),
                  "the leading sizes of the sequence and the values to be equal");
  }
  call.give(values, call.flag("out_int32") ? DType::kInt32 : DType::kInt64);
}

void isin(Call& call) { call.give(*call.operand(0).shape, DType::kBool); }

void histc(Call& call) {
  const Expr bins = call.size("bins", 100);
  call.at_most(1, bins, "at least one bin");
  call.give({bins}, call.tensor(0).dtype);
}

void diff(Call& call) {
  TensorType result = ranked(call, 0, 1);
  const size_t dim = call.dim("dim", result.shape.size(), -1);
  const int64_t order = call.integer("n", 1);
  call.check(order >= 0, "an order that is not negative");
  if (order == 0) call.set_gradient(Gradient::kFromFirst);
  for (const char* key : {"prepend", "append"}) {
    if (!call.has(key) || order == 0) continue;
    const TensorType& extra = ranked(call, key, result.shape.size(), result.shape.size());
    require_shape(call, without(extra.shape, dim), without(result.shape, dim),
                  "equal sizes in the other dimensions");
    result.shape[dim] = result.shape[dim] + extra.shape[dim];
    result.dtype = promote(call, result.dtype, extra.dtype);
  }
  result.shape[dim] = call.simplify(max(result.shape[dim] - order, 0));
  call.give(result);
}

}  // namespace

void add_reductions(Registry& registry) {
  registry.add("sum nansum prod", sum);
  registry.add("mean nanmean", mean);
  registry.add("amax amin", extreme);
  registry.add("aminmax", both_extremes);
  registry.add("max min", min_max);
  registry.add("median nanmedian", median);
  registry.add("mode kthvalue", pick);
  registry.add("argmax argmin", position);
  registry.add("count_nonzero", count_nonzero);
  registry.add("any all", any_all);
  registry.add("var std var_mean std_mean", deviation);
  registry.add("logsumexp special_logsumexp", logsumexp);
  registry.add("norm linalg_norm linalg_vector_norm frobenius_norm", norm);
  registry.add("trace", trace);
  registry.add("cumsum cumprod", cumulative);
  registry.add(
      "softmax log_softmax _softmax _log_softmax _safe_softmax special_softmax special_log_softmax "
      "logcumsumexp",
      softmax);
  registry.add("sort cummax cummin", sort);
  registry.add("argsort", argsort);
  registry.add("msort", like_first);
  registry.add("topk", topk);
  registry.add("searchsorted bucketize", search);
  registry.add("isin", isin);
  registry.add("histc", histc, Gradient::kNever);
  registry.add("diff", diff);
}

}  // namespace preshape::rules
