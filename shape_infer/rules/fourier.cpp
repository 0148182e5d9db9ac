#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void fourier(Call& call) {
  TensorType result = ranked(call, 0, 1);
  const std::string_view name = call.name().substr(4);
  const bool single = name.ends_with('t');
  const bool halves = name.starts_with("rfft") || name.starts_with("ihfft");
  const bool doubles = name.starts_with("irfft") || name.starts_with("hfft");
  call.check(!halves || !is_complex(result.dtype), "a real tensor");
  const Shape lengths = call.sizes(single ? "n" : "s");
  std::vector<int64_t> dims = call.integers("dim");
  if (!call.has("dim")) {
    const size_t all = lengths.empty() ? result.shape.size() : lengths.size();
    for (auto i = static_cast<int64_t>(single ? 1 : name.ends_with('2') ? 2 : all); i > 0; --i) {
      dims.push_back(-i);
    }
  }
  if (dims.empty()) Call::refuse("it transforms no dimension");
  call.check(lengths.empty() || lengths.size() == dims.size(), "a length for each dimension");
  for (size_t i = 0; i < dims.size(); ++i) {
    Expr& size = result.shape[call.wrap(dims[i], result.shape.size())];
    const bool last = i + 1 == dims.size();
    if (!lengths.empty() && lengths[i].constant() != -1) {
      size = lengths[i];
    } else if (last && doubles) {
      size = 2 * (size - 1);
    }
    call.at_most(1, size, "positive lengths");
    if (last && halves) size = floor_div(size, 2) + 1;
  }
  const DType dtype = to_complex(to_floating(result.dtype));
  call.give(result.shape, doubles ? to_real(dtype) : dtype);
}

void fourier_kernel(Call& call) {
  TensorType result = call.tensor(0);
  const std::vector<int64_t> dims = call.integers(1);
  call.check(!dims.empty() && !result.shape.empty(), "a dimension to transform");
  Expr& last = result.shape[call.wrap(dims.back(), result.shape.size())];
  if (call.flag("onesided")) last = floor_div(last, 2) + 1;
  const bool to_signal = call.has("last_dim_size");
  if (to_signal) last = call.size("last_dim_size");
  call.give(result.shape, to_signal ? to_real(result.dtype) : to_complex(result.dtype));
}

void stft(Call& call) {
  const TensorType& self = floating(call, ranked(call, 0, 1, 2));
  const Expr width = call.size(1);
  const Expr hop = call.has("hop_length") ? call.size("hop_length") : floor_div(width, 4);
  const bool centered = call.flag("center", call.overload() == "center");
  const Expr length = self.shape.back() + (centered ? 2 * floor_div(width, 2) : 0);
  call.at_most(1, hop, "a positive hop");
  call.at_most(width, length, "a signal as long as n_fft");
  const bool complex =
      is_complex(self.dtype) || (call.has("window") && is_complex(call.tensor("window").dtype));
  const Shape shape = concat(leading(self.shape, 1),
                             {call.flag("onesided", !complex) ? floor_div(width, 2) + 1 : width,
                              floor_div(length - width, hop) + 1});
  const DType dtype = to_complex(result_type(call, {0, "window"}));
  if (call.flag("return_complex", complex)) return call.give(shape, dtype);
  call.give(concat(shape, {2}), to_real(dtype));
}

}  // namespace

void add_fourier(Registry& registry) {
  registry.add(
      "fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn "
      "fft_irfft fft_irfft2 fft_irfftn fft_hfft fft_ihfft",
      fourier);
  registry.add("fft_fftshift fft_ifftshift", like_first);
  registry.add("_fft_r2c _fft_c2r _fft_c2c", fourier_kernel);
  registry.add("stft", stft);
}

}  // namespace preshape::rules
