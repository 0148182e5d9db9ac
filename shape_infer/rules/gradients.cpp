#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void like_second(Call& call) { call.give(call.tensor(1)); }

void embedding_backward(Call& call) {
  const TensorType& gradient = ranked(call, 0, 1);
  call.give({call.size("num_weights"), gradient.shape.back()}, gradient.dtype);
}

/// The gradients of the input, the weight and the bias, as far as output_mask asks for them.
void layer_backward(Call& call) {
  const std::vector<int64_t> wanted = call.integers("output_mask");
  call.check(wanted.size() == 3, "a mask of 3 entries");
  const bool convolution = call.name() == "convolution_backward";
  for (size_t i = 0; i < 3; ++i) {
    if (wanted[i] == 0) {
      call.give_scalar(Unknown{"this gradient was not asked for"});
    } else if (i == 0) {
      like_second(call);
    } else {
      const TensorType& weight = call.tensor("weight");
      call.give(convolution && i == 2 ? Shape{ranked(call, 0, 2).shape[1]} : weight.shape,
                weight.dtype);
    }
  }
}

}  // namespace

void add_gradients(Registry& registry) {
  registry.add("avg_pool2d_backward _adaptive_avg_pool2d_backward max_pool2d_with_indices_backward",
               like_second);
  registry.add("embedding_dense_backward", embedding_backward);
  registry.add("convolution_backward native_layer_norm_backward native_group_norm_backward",
               layer_backward);
}

}  // namespace preshape::rules
