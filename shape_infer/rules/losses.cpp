#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

/// A reduction of 0 is "none"; the mean, which is the default, and the sum give one number.
void give_loss(Call& call, const Shape& each, DType dtype) {
  call.give(call.integer("reduction", 1) == 0 ? each : Shape{}, dtype);
}

Shape both(Call& call) { return broadcast(call, call.tensor(0).shape, call.tensor(1).shape); }

/// The promoted dtype of the first two arguments.
DType loss_dtype(Call& call) {
  if (is_integral(call.tensor(0).dtype))
    Call::refuse("predictions that are integers are not covered");
  return result_type(call, {0, 1});
}

void elementwise_loss(Call& call) {
  const DType dtype = loss_dtype(call);
  give_loss(call, both(call), call.name() == "l1_loss" ? to_real(dtype) : dtype);
}

void loss_in_input_dtype(Call& call) {
  loss_dtype(call);
  give_loss(call, both(call), call.tensor(0).dtype);
}

void binary_cross_entropy(Call& call) {
  const TensorType& self = floating(call, call.tensor(0));
  const TensorType& target = call.tensor(1);
  require_shape(call, self.shape, target.shape, "a target of the input's shape");
  give_loss(call, self.shape, call.name().ends_with("logits") ? target.dtype : self.dtype);
}

void margin_ranking_loss(Call& call) {
  give_loss(call, broadcast(call, both(call), call.tensor(2).shape),
            to_floating(result_type(call, {0, 1, 2})));
}

void classification_loss(Call& call) {
  const TensorType& self = floating(call, ranked(call, 0, 1));
  const TensorType& target = call.tensor(1);
  const size_t classes = self.shape.size() == 1 ? 0 : 1;
  const Shape each = without(self.shape, classes);
  if (call.has("weight")) {
    call.equal(product(call.tensor("weight").shape), self.shape[classes],
               "a weight for each class");
  }
  call.set_work(product(self.shape));
  if (call.name() == "cross_entropy_loss" && is_floating(target.dtype)) {
    require_shape(call, target.shape, self.shape, "probabilities of the input's shape");
    return give_loss(call, each, result_type(call, {0, 1, "weight"}));
  }
  call.check(target.dtype == DType::kInt64 || target.dtype == DType::kUInt8, "int64 targets");
  if (!each.empty()) require_shape(call, target.shape, each, "a target for each prediction");
  if (call.integer("reduction", 1) == 0) call.set_work(self.shape[classes]);
  give_loss(call, each, self.dtype);
  if (call.name().ends_with("_forward")) call.give_detached({}, self.dtype);
}

void cosine_embedding_loss(Call& call) {
  const Shape shape = both(call);
  ranked(call, 0, 1, 2);
  give_loss(call, broadcast(call, without(shape, shape.size() - 1), call.tensor(2).shape),
            promote(call, loss_dtype(call), to_floating(call.tensor(1).dtype)));
}

void margin_loss(Call& call) {
  const TensorType& self = floating(call, call.tensor(0));
  const bool per_target = call.name() == "multi_margin_loss" && !call.tensor(1).shape.empty();
  const Shape each = self.shape.size() == 2 ? Shape{self.shape[0]}
                     : per_target           ? Shape{1}
                                            : Shape{};
  give_loss(call, each, self.dtype);
}

void ctc_loss(Call& call) {
  const TensorType& input = floating(call, ranked(call, 0, 2, 3));
  give_loss(call, part(input.shape, 1, input.shape.size() - 1), input.dtype);
}

void cosine_similarity(Call& call) {
  const Shape shape = both(call);
  call.give(without(shape, call.dim("dim", shape.size(), 1)), result_type(call, {0, 1}));
}

void pairwise_distance(Call& call) {
  Shape shape = both(call);
  if (!shape.empty()) shape.back() = 1;
  call.give(call.flag("keepdim") ? shape : without(shape, shape.size() - 1),
            to_real(to_floating(result_type(call, {0, 1}))));
}

void cdist(Call& call) {
  const Shape& left = floating(call, ranked(call, 0, 2)).shape;
  const Shape& right = ranked(call, 1, 2).shape;
  call.set_work(3 * call.equal(left.back(), right.back(), "points with as many coordinates each"));
  const Shape batch =
      broadcast(call, part(left, 0, left.size() - 2), part(right, 0, right.size() - 2));
  call.give(concat(batch, {left[left.size() - 2], right[right.size() - 2]}),
            same_dtype(call, {0, 1}));
}

void pdist(Call& call) {
  const TensorType& self = ranked(call, 0, 2, 2);
  call.give({floor_div(self.shape[0] * (self.shape[0] - 1), 2)}, self.dtype);
}

void dist(Call& call) {
  both(call);
  call.give({}, to_real(result_type(call, {0, 1})));
}

}  // namespace

void add_losses(Registry& registry) {
  registry.add("mse_loss l1_loss smooth_l1_loss kl_div poisson_nll_loss", elementwise_loss);
  registry.add("hinge_embedding_loss", loss_in_input_dtype, Gradient::kFromFirst);
  registry.add("huber_loss soft_margin_loss", loss_in_input_dtype);
  registry.add("binary_cross_entropy binary_cross_entropy_with_logits", binary_cross_entropy);
  registry.add("margin_ranking_loss", margin_ranking_loss);
  registry.add(
      "cross_entropy_loss nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward",
      classification_loss);
  registry.add("cosine_embedding_loss", cosine_embedding_loss);
  registry.add("multi_margin_loss multilabel_margin_loss", margin_loss);
  registry.add("ctc_loss", ctc_loss);
  registry.add("cosine_similarity", cosine_similarity);
  registry.add("pairwise_distance", pairwise_distance);
  registry.add("cdist _cdist_forward", cdist);
  registry.add("pdist _pdist_forward", pdist);
  registry.add("dist", dist);
}

}  // namespace preshape::rules
