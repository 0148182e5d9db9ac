#include <cmath>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void pad(Call& call) {
  TensorType result = call.tensor(0);
  const Shape amounts = call.sizes(1);
  const size_t count = amounts.size() / 2;
  const size_t rank = result.shape.size();
  call.check(amounts.size() % 2 == 0 && count <= rank, "two amounts for each padded dimension");
  const std::string_view mode = call.name() == "pad" ? call.text("mode", "constant") : call.name();
  const bool constant = mode.starts_with("constant");
  if (!constant) ranked(call, 0, count + 1, count + 2);
  for (size_t i = 0; i < count; ++i) {
    Expr& size = result.shape[rank - 1 - i];
    for (const Expr& amount : {amounts[2 * i], amounts[2 * i + 1]}) {
      if (mode.starts_with("reflect")) call.at_most(amount + 1, size, "padding below the size");
      if (mode == "circular") call.at_most(amount, size, "padding that wraps at most once");
    }
    size = call.simplify(size + amounts[2 * i] + amounts[2 * i + 1]);
    call.at_most(0, size, "sizes that are not negative");
  }
  // On the CPU, autocast widens only the kernels that reflect and replicate.
  if (call.is_autocast() && call.name() == "pad" &&
      (constant || mode == "circular" || (mode == "reflect" && count == 3))) {
    call.set_autocast({}, result.dtype);
    result.dtype = call.tensor(0).dtype;
  }
  call.give(result);
}

/// floor(size * scale), as PyTorch computes it in double precision.
Expr scaled(Call& call, const Expr& size, double scale) {
  constexpr int64_t kDenominator = 1024;
  call.check(scale > 0 && scale < 1e6, "a positive scale factor");
  const double numerator = scale * kDenominator;
  if (numerator == std::floor(numerator)) {
    return call.simplify(floor_div(size * static_cast<int64_t>(numerator), kDenominator));
  }
  if (!size.constant() || *size.constant() > INT32_MAX) {
    Call::refuse("its scale factor is not exact in binary");
  }
  return static_cast<int64_t>(static_cast<double>(*size.constant()) * scale);
}

void upsample(Call& call) {
  const size_t count = spatial_dims(call);
  const TensorType& self = ranked(call, 0, count + 2, count + 2);
  call.check(call.has("output_size") != call.has("scale_factors"), "a size or scale factors");
  Shape spatial = call.sizes("output_size");
  if (call.has("scale_factors")) {
    for (const double scale : call.numbers("scale_factors")) {
      spatial.push_back(scaled(call, size_at(self.shape, 2 + spatial.size()), scale));
    }
  }
  call.check(spatial.size() == count, "a size or a factor for each spatial dimension");
  for (const Expr& size : spatial) call.at_most(1, size, "an output that is not empty");
  call.give(concat(part(self.shape, 0, 2), spatial), self.dtype);
}

void grid_sample(Call& call) {
  const Shape& input = ranked(call, 0, 4, 5).shape;
  const Shape& grid = ranked(call, 1, input.size(), input.size()).shape;
  call.equal(input[0], grid[0], "equal batch sizes");
  call.equal(grid.back(), static_cast<int64_t>(input.size()) - 2,
             "a coordinate for each dimension");
  call.give(concat(part(input, 0, 2), part(grid, 1, grid.size() - 1)), same_dtype(call, {0, 1}));
}

void affine_grid(Call& call) {
  const TensorType& theta = floating(call, ranked(call, 0, 3, 3));
  const Shape size = call.sizes(1);
  call.check(size.size() == 4 || size.size() == 5, "4 or 5 sizes");
  const auto count = static_cast<int64_t>(size.size()) - 2;
  require_shape(call, theta.shape, {size[0], count, count + 1}, "an affine matrix for each image");
  call.give(concat(without(size, 1), {count}), theta.dtype);
}

void pixel_shuffle(Call& call) {
  TensorType result = ranked(call, 0, 3);
  const Expr factor = call.size(1);
  call.at_most(1, factor, "a positive factor");
  for (size_t i = 0; i < 3; ++i) {
    Expr& size = result.shape[result.shape.size() - 3 + i];
    const Expr change = i == 0 ? factor * factor : factor;
    const bool shrinks = (i == 0) == (call.name() == "pixel_shuffle");
    if (shrinks) call.equal(mod(size, change), 0, "sizes that the factor divides");
    size = shrinks ? floor_div(size, change) : size * change;
  }
  call.give(result);
}

void channel_shuffle(Call& call) {
  call.at_most(1, call.size(1), "a positive number of groups");
  call.equal(mod(ranked(call, 0, 3).shape[1], call.size(1)), 0, "groups that divide the channels");
  like_first(call);
}

}  // namespace

void add_resampling(Registry& registry) {
  registry.add(
      "pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
      "replication_pad2d replication_pad3d",
      pad);
  registry.add(
      "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
      "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
      "upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
      upsample);
  registry.add("grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample);
  registry.add("affine_grid_generator", affine_grid);
  registry.add("pixel_shuffle pixel_unshuffle", pixel_shuffle);
  registry.add("channel_shuffle", channel_shuffle);
}

}  // namespace preshape::rules
