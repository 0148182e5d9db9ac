// What autocast does to each operator, whether PyTorch lists it or it is made of listed ones.

#include "shape_infer/rules/registry.h"

namespace preshape::rules {

void add_autocast(Registry& registry) {
  for (Cast Operator::* device : {&Operator::on_cpu, &Operator::on_cuda}) {
    registry.autocast(
        "_convolution _convolution_mode conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
        "conv_transpose3d prelu addmm addbmm baddbmm bmm mm matmul linalg_matmul linalg_vecdot "
        "linear einsum "
        "scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell "
        "rnn_relu_cell",
        device, Cast::kLower);
    registry.autocast(
        "prod cdist mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss "
        "multi_margin_loss multilabel_margin_loss poisson_nll_loss hinge_embedding_loss "
        "margin_ranking_loss cosine_embedding_loss "
        "binary_cross_entropy_with_logits cross_entropy_loss nll_loss nll_loss_nd nll_loss2d",
        device, Cast::kFloat32);
  }

  registry.autocast("tensordot _native_multi_head_attention", &Operator::on_cpu, Cast::kLower);
  registry.autocast(
      "avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d max_unpool2d max_unpool3d "
      "binary_cross_entropy ctc_loss grid_sampler grid_sampler_2d grid_sampler_3d polar trace stft "
      "linalg_inv linalg_cholesky "
      "view_as_complex pad reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
      "replication_pad3d fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 "
      "fft_rfftn fft_irfft fft_irfft2 fft_irfftn fft_hfft fft_ihfft",
      &Operator::on_cpu, Cast::kFloat32);
  registry.autocast("cat stack index_copy", &Operator::on_cpu, Cast::kWidest);

  registry.autocast("convolution addmv addr mv", &Operator::on_cuda, Cast::kLower);
  registry.autocast(
      "acos asin arccos arcsin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal "
      "rsqrt pow square softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm "
      "norm linalg_norm linalg_vector_norm cosine_similarity pairwise_distance dist pdist renorm "
      "logsumexp softmax log_softmax cumprod cumsum sum upsample_nearest1d upsample_nearest2d "
      "upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
      "_upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d "
      "upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
      &Operator::on_cuda, Cast::kFloat32);
  registry.autocast(
      "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
      &Operator::on_cuda, Cast::kWidest);
}

}  // namespace preshape::rules
