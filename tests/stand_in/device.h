#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

namespace stand_in {

/// How often the host has read the device's memory or waited for it.
extern std::atomic<int64_t> host_reads;
/// While set, either is an error, as in the capture of a CUDA graph. Kernels still run at once.
extern std::atomic<bool> capturing;

/// The same memory as a CPU tensor, which counts as no read.
at::Tensor on_host(const at::Tensor& tensor);

}  // namespace stand_in
