"""Keeps a stage from running on a weight that the meta device or `to_empty` has left unfilled.

Such a parameter or buffer is marked in its own memory, so that any way of filling it counts.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .names import listed, local, plain_name

# The attribute that names a module's buffers that had no data when they were last looked at.
PENDING = "_unfilled_buffers"
_MARK = 0xA5


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def is_unfilled(tensor: torch.Tensor | None) -> bool:
    if tensor is None or tensor.is_meta:
        return tensor is not None
    part = local(tensor)
    marks = part.isnan() if _is_inexact(part) else _bytes(part) == _MARK
    return part.numel() > 0 and bool(marks.all())


def mark(tensor: torch.Tensor) -> torch.Tensor:
    if _is_inexact(tensor):
        tensor.detach().fill_(torch.nan)
    else:
        _bytes(tensor).fill_(_MARK)
    return tensor


def _ends(parameter: torch.Tensor) -> torch.Tensor | None:
    """A view of the first and last element. Marking no more leaves the other pages untouched."""
    part = local(parameter).detach()
    if type(part) is not torch.Tensor or part.is_meta or not _is_inexact(part) or not part.numel():
        return None
    last = sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
    return part.as_strided([2 if last else 1], [last or 1])


def mark_parameter(parameter: torch.Tensor) -> None:
    if (ends := _ends(parameter)) is not None:
        mark(ends)


@contextmanager
def buffers_carried_over(module: nn.Module) -> Iterator[None]:
    """While the module's buffers get new memory. Those that no checkpoint would restore keep their
    values, and those that have none are marked."""
    before = {name: tensor for name, tensor in module._buffers.items() if tensor is not None}
    pending = vars(module).get(PENDING, ())
    empty = [n for n, t in before.items() if t.is_meta or (n in pending and is_unfilled(t))]
    yield
    for name, old in before.items():
        new = module._buffers[name]
        if new is old or new.is_meta or type(new) is not torch.Tensor:
            continue
        if name in empty:
            mark(new)
        elif name in module._non_persistent_buffers_set and old.shape == new.shape:
            new.detach().copy_(old.detach())


def complaint(stage: nn.Module) -> str | None:
    """A message that names the unfilled weights, or an empty one if there are none. Returns None
    if that cannot be told, as on the meta device or in a trace."""
    is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    if is_traced or any(p.is_meta for p in stage.parameters()):
        return None
    ends = {plain_name(name): _ends(parameter) for name, parameter in stage.named_parameters()}
    if names := [name for name, pair in ends.items() if pair is not None and pair.isnan().any()]:
        return (
            f"preshape: the stage has no values for the parameter {listed(names)}. After "
            "to_empty(), call preshape.load_weights(stage, folder), or initialise each weight"
        )
    names = [
        plain_name(f"{path}.{name}".lstrip("."))
        for path, module in stage.named_modules()
        for name in vars(module).get(PENDING, ())
        if is_unfilled(module._buffers.get(name))
    ]
    if names:
        return (
            f"preshape: the stage has no values for the buffer {listed(names)}, since "
            "the model was exported on the meta device and no checkpoint has supplied them. After "
            f'to_empty(), fill each: stage.get_buffer("{names[0]}").copy_(values)'
        )
    return ""
