"""Whether a stored tensor suits a stage's weight, and which part of it this rank holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from .._native import Error


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether it is a type that quantised weights are stored in."""
    return dtype.itemsize == 1 and dtype != torch.bool


def check_fit(key: str, place: Path, shape: Any, dtype: torch.dtype, target: torch.Tensor) -> None:
    if target.is_floating_point() and dtype != target.dtype and is_narrow(dtype):
        raise Error(
            f"preshape: {key} is quantised to {dtype} in {place}, and a copy would lose its "
            "scales; use a checkpoint that is not quantised"
        )
    if list(shape) != list(target.shape):
        raise Error(f"preshape: {key} is {list(shape)} in {place}, but {list(target.shape)} here")


def own_region(target: torch.Tensor) -> tuple[slice, ...]:
    """Where this rank's part of `target` lies in the whole tensor."""
    if not isinstance(target, DTensor):
        return tuple(slice(0, size) for size in target.shape)
    sizes, starts = compute_local_shape_and_global_offset(
        target.shape, target.device_mesh, target.placements
    )
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
