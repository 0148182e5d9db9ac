"""Keeps a stage from running on a buffer that the meta device or `to_empty` has left unfilled.

Such a buffer is marked in its own memory, so that any way of filling it counts.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .._native import Error

# The attribute that names a module's buffers that had no data when they were last looked at.
PENDING = "_unfilled_buffers"
_MARK = 0xA5


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _is_unfilled(tensor: torch.Tensor | None) -> bool:
    if tensor is None or tensor.is_meta:
        return tensor is not None
    local = getattr(tensor, "_local_tensor", tensor)
    marks = local.isnan() if _is_inexact(local) else _bytes(local) == _MARK
    return local.numel() > 0 and bool(marks.all())


@contextmanager
def carried_over(module: nn.Module) -> Iterator[None]:
    """While the module's buffers get new memory. Those that no checkpoint would restore keep their
    values, and those that have none are marked."""
    before = {name: tensor for name, tensor in module._buffers.items() if tensor is not None}
    pending = vars(module).get(PENDING, ())
    empty = [n for n, t in before.items() if t.is_meta or (n in pending and _is_unfilled(t))]
    yield
    for name, old in before.items():
        new = module._buffers[name]
        if new is old or new.is_meta or type(new) is not torch.Tensor:
            continue
        if name not in empty:
            if name in module._non_persistent_buffers_set and old.shape == new.shape:
                new.detach().copy_(old.detach())
        elif _is_inexact(new):
            new.detach().fill_(torch.nan)
        else:
            _bytes(new).fill_(_MARK)


def refuse_unfilled(stage: nn.Module) -> bool:
    """Returns whether it could tell, which it cannot on the meta device or in a trace."""
    if torch._guards.detect_fake_mode() or any(p.is_meta for p in stage.parameters()):
        return False
    names = [
        f"{path}.{name}".lstrip(".").replace("._checkpoint_wrapped_module", "")
        for path, module in stage.named_modules()
        for name in vars(module).get(PENDING, ())
        if _is_unfilled(module._buffers.get(name))
    ]
    if names:
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        raise Error(
            f"preshape: the stage has no values for the buffer {', '.join(names[:4])}{more}, since "
            "the model was exported on the meta device and no checkpoint has supplied them. After "
            f'to_empty(), fill each: stage.get_buffer("{names[0]}").copy_(values)'
        )
    return True
