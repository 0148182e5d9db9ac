"""The tensors on which a stage is primed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from ..._tensors import Layouts, TensorType, dense


def _holds_integers(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def integer_ranges(tensors: Sequence[torch.Tensor]) -> list[list[int]] | None:
    """The least and the greatest value of each tensor of integers, and zeros for the others.

    Returns None if no tensor holds integers, or if one of those is empty.
    """
    integers = {i: dense(t) for i, t in enumerate(tensors) if _holds_integers(t.dtype)}
    if not integers or not all(tensor.numel() for tensor in integers.values()):
        return None
    return [
        torch.stack(integers[i].long().aminmax()).tolist() if i in integers else [0, 0]
        for i in range(len(tensors))
    ]


def invent(
    layouts: Layouts, signature: Sequence[TensorType], integers: Sequence[int]
) -> list[torch.Tensor]:
    """Values between -1 and 1 spread over a router's experts, and are valid if cast to indices."""
    generator = torch.Generator().manual_seed(0)

    def varied(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.sub_(0.5).mul_(1.8).to(device, dtype)

    def local(each: TensorType, integer: int) -> torch.Tensor:
        if _holds_integers(each.dtype):
            return layouts.local(each, partial(torch.full, fill_value=integer))
        return layouts.local(each, torch.ones if each.dtype == torch.bool else varied)

    return [layouts.wrap(local(*pair), pair[0]) for pair in zip(signature, integers, strict=True)]
