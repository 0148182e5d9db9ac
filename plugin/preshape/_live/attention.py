"""Lets a trace pass through the attention kernels that only an accelerator has."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.backends import cuda as kernels
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._import_hook import after_import
from .redirect import redirect

# These choose a kernel by the flags that sdpa_kernel sets.
CHOOSE_A_KERNEL = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.nn.functional.multi_head_attention_forward,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)


@contextmanager
def cpu_kernels() -> Iterator[None]:
    """The CPU's flash kernel stands in for any fused one, whose memory layout it has. The math
    kernel takes the inputs that it cannot."""
    flash, math = kernels.flash_sdp_enabled(), kernels.math_sdp_enabled()
    fused = flash or kernels.mem_efficient_sdp_enabled() or kernels.cudnn_sdp_enabled()
    kernels.enable_flash_sdp(fused)
    kernels.enable_math_sdp(True)
    try:
        yield
    finally:
        kernels.enable_flash_sdp(flash)
        kernels.enable_math_sdp(math)


def replace_flex_attention() -> None:
    """PyTorch refuses FlexAttention with gradients on a CPU, and ties the length to that of the
    block mask. Neither the mask nor the score function can change a shape, so they are not run."""
    after_import("torch.nn.attention.flex_attention", _replace_flex_attention)


def _replace_flex_attention() -> None:
    from torch._higher_order_ops.flex_attention import flex_attention as operator
    from torch.nn.attention import flex_attention as module

    signature = inspect.signature(module.flex_attention)
    casts = torch._C.DispatchKey.AutocastCUDA in operator.py_kernels

    def attend(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        query, key, value = given["query"], given["key"], given["value"]
        dtype = query.dtype
        if casts and torch.is_autocast_enabled("cpu") and dtype != torch.float64:
            dtype = torch.get_autocast_dtype("cpu")
        # The result has the query's layout, and depends on all three for its gradient.
        output = _like(query, value.shape[-1], dtype)
        output += (query.sum() + key.sum() + value.sum()).to(dtype)
        scores = output.float().sum(-1)
        if (wanted := given.get("return_aux")) is not None:
            largest = scores.detach() if wanted.max_scores else None
            return output, module.AuxOutput(lse=scores if wanted.lse else None, max_scores=largest)
        return (output, scores) if given.get("return_lse") else output

    def any_mask(mod_fn: Any, B: Any, H: Any, Q_LEN: Any, KV_LEN: Any, *_: Any, **__: Any) -> Any:
        sizes = [1 if size is None else size for size in (B, H, Q_LEN, KV_LEN)]
        return torch.empty(sizes, dtype=torch.bool, device="cpu")

    redirect(module, "flex_attention", attend)
    redirect(module, "create_mask", any_mask)


def _like(query: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Queries are laid out by head or by position, and the result follows suit."""
    batch, heads, length, _ = query.shape
    by_position = statically_known_true(query.stride(1) < query.stride(2))
    sizes = (batch, length, heads, width) if by_position else (batch, heads, length, width)
    output = query.new_empty(sizes, dtype=dtype)
    return output.transpose(1, 2) if by_position else output
