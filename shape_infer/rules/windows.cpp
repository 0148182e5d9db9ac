#include <utility>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

/// How a window moves over each spatial dimension.
struct Window {
  Shape kernel;
  Shape stride;
  Shape padding;
  Shape dilation;
  bool ceil_mode = false;

  Expr reach(size_t i) const { return dilation[i] * (kernel[i] - 1) + 1; }
};

Window read_window(Call& call, Shape kernel, const Shape& usual_stride, bool padded = true) {
  const size_t count = kernel.size();
  Window window{std::move(kernel), spread(call, "stride", count, usual_stride),
                padded ? spread(call, "padding", count, {0}) : Shape(count),
                spread(call, "dilation", count, {1}), call.flag("ceil_mode")};
  for (size_t i = 0; i < count; ++i) {
    for (const Shape* sizes : {&window.kernel, &window.stride, &window.dilation}) {
      call.at_most(1, (*sizes)[i], "a positive kernel size, stride and dilation");
    }
    call.at_most(0, window.padding[i], "padding that is not negative");
  }
  return window;
}

/// The number of positions in each of the trailing dimensions of `shape`.
Shape positions(Call& call, const Window& window, const Shape& shape) {
  Shape result = part(shape, shape.size() - window.kernel.size());
  for (size_t i = 0; i < result.size(); ++i) {
    const Expr& stride = window.stride[i];
    const Expr room = result[i] + 2 * window.padding[i] - window.reach(i);
    call.at_most(window.ceil_mode ? 1 - stride : 0, room, "an input as large as the kernel");
    Expr count = (window.ceil_mode ? ceil_div(room, stride) : floor_div(room, stride)) + 1;
    // The last window must start inside the input or its leading padding.
    if (window.ceil_mode && !call.known(le(stride + window.padding[i], window.reach(i)))) {
      count = min(count, ceil_div(result[i] + window.padding[i], stride));
    }
    result[i] = call.simplify(count);
  }
  return result;
}

void convolution(Call& call) {
  const Shape& weight = ranked(call, 1, 3, 5).shape;
  const size_t count = weight.size() - 2;
  if (call.name().ends_with('d')) ranked(call, 1, spatial_dims(call) + 2, spatial_dims(call) + 2);
  const Shape& input = ranked(call, 0, count + 1, count + 2).shape;
  const bool transposed = call.name().starts_with("conv_transpose") || call.flag("transposed");
  const bool by_word = call.overload() == "padding" || call.name() == "_convolution_mode";
  const Window window = read_window(call, part(weight, 2), {1}, !by_word);
  const Expr groups = call.size("groups", 1);
  call.at_most(1, groups, "a positive number of groups");
  call.equal(mod(weight[0], groups), 0, "groups that divide the weight's first size");
  const size_t channel = input.size() - count - 1;
  call.equal(input[channel], transposed ? weight[0] : weight[1] * groups,
             "the input's channels to match the weight's");
  const Expr channels = transposed ? weight[1] * groups : weight[0];
  if (call.has("bias")) {
    require_shape(call, call.tensor("bias").shape, {channels}, "a bias for each output channel");
  }

  Shape spatial = part(input, channel + 1);
  if (transposed) {
    const Shape extra = spread(call, "output_padding", count, {0});
    for (size_t i = 0; i < count; ++i) {
      spatial[i] =
          (spatial[i] - 1) * window.stride[i] - 2 * window.padding[i] + window.reach(i) + extra[i];
      call.at_most(1, spatial[i], "an output that is not empty");
    }
  } else if (by_word && call.text("padding") == "same") {
    require_shape(call, window.stride, Shape(count, 1), "a stride of 1 with padding \"same\"");
  } else {
    call.check(!by_word || call.text("padding", "valid") == "valid",
               "padding \"same\" or \"valid\"");
    spatial = positions(call, window, input);
  }
  call.set_work(2 * product(part(weight, 1)));
  call.give(concat(concat(part(input, 0, channel), {channels}), spatial), same_dtype(call, {0, 1}));
}

void give_pooled(Call& call, const Shape& spatial, bool with_indices) {
  const TensorType& self = call.tensor(0);
  const Shape shape = concat(part(self.shape, 0, self.shape.size() - spatial.size()), spatial);
  call.give(shape, self.dtype);
  if (with_indices) call.give(shape, DType::kInt64);
}

void pool(Call& call) {
  const size_t count = spatial_dims(call);
  const Shape& input = ranked(call, 0, count + 1, count + 2).shape;
  const Shape kernel = spread(call, "kernel_size", count);
  const Window window = read_window(call, kernel, kernel);
  for (size_t i = 0; i < count; ++i) {
    call.at_most(2 * window.padding[i], window.reach(i), "padding of at most half the kernel");
  }
  call.set_work(product(kernel));
  give_pooled(call, positions(call, window, input), call.name().ends_with("with_indices"));
}

void adaptive_pool(Call& call) {
  const size_t count = spatial_dims(call);
  ranked(call, 0, count + 1, count + 2);
  const Shape spatial = spread(call, "output_size", count);
  require_sizes(call, spatial);
  give_pooled(call, spatial, call.name().starts_with("adaptive_max"));
}

void im2col(Call& call) {
  const TensorType& self = ranked(call, 0, 3, 4);
  const Window window = read_window(call, spread(call, "kernel_size", 2), {1});
  Shape shape = part(self.shape, 0, self.shape.size() - 2);
  shape.back() = shape.back() * product(window.kernel);
  shape.push_back(product(positions(call, window, self.shape)));
  call.give(std::move(shape), self.dtype);
}

void col2im(Call& call) {
  const TensorType& self = ranked(call, 0, 2, 3);
  const Window window = read_window(call, spread(call, "kernel_size", 2), {1});
  const Shape spatial = spread(call, "output_size", 2);
  call.equal(self.shape.back(), product(positions(call, window, spatial)),
             "a column for each window");
  Shape shape = part(self.shape, 0, self.shape.size() - 1);
  call.equal(mod(shape.back(), product(window.kernel)), 0, "columns that hold whole windows");
  shape.back() = floor_div(shape.back(), product(window.kernel));
  call.give(concat(shape, spatial), self.dtype);
}

}  // namespace

void add_windows(Registry& registry) {
  registry.add(
      "convolution _convolution _convolution_mode conv1d conv2d conv3d conv_transpose1d "
      "conv_transpose2d conv_transpose3d",
      convolution);
  registry.add(
      "avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d max_pool1d_with_indices "
      "max_pool2d_with_indices max_pool3d_with_indices",
      pool);
  registry.add(
      "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d "
      "_adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d "
      "max_unpool2d max_unpool3d",
      adaptive_pool);
  registry.add("im2col", im2col);
  registry.add("col2im", col2im);
}

}  // namespace preshape::rules
