"""A kernel that torch.library knows nothing of."""

import torch
import triton
import triton.language as tl


@triton.jit
def _double(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)


def doubled(tensor):
    tensor = tensor.contiguous()
    result = torch.empty_like(tensor)
    _double[(triton.cdiv(tensor.numel(), 128),)](tensor, result, tensor.numel(), 128)
    return result
