"""The memory and the time that the trainer's own optimizers take."""

from __future__ import annotations

import weakref
from functools import wraps
from itertools import accumulate
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as global_hooks
from torch.utils._pytree import tree_leaves

from .meter import Meter, bytes_on

_made: list[weakref.ref[Optimizer]] = []


def install() -> None:
    start = Optimizer.__init__

    @wraps(start)
    def noting(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        _made.append(weakref.ref(self))

    Optimizer.__init__ = noting


def state_bytes(device: torch.device) -> int:
    return bytes_on(device, tree_leaves([list(each.state.values()) for each in _optimizers()]))


def measure(device: torch.device) -> dict[str, Any] | None:
    """Steps on zero gradients, at a learning rate of zero and with no hooks. The trainer must not
    run again afterwards. Returns None if it has no optimizer."""
    if not (optimizers := _optimizers()):
        return None
    global_hooks._global_optimizer_pre_hooks.clear()
    global_hooks._global_optimizer_post_hooks.clear()
    for optimizer in optimizers:
        optimizer._optimizer_step_pre_hooks.clear()
        optimizer._optimizer_step_post_hooks.clear()
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * 0
        for parameter in _parameters(optimizer):
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    loaded, meter = state_bytes(device), Meter(device, counts_bytes=True)
    with meter.running():
        # The first step makes the state, and the second is like every later one.
        for _ in range(2):
            meter.mark()
            for optimizer in optimizers:
                type(optimizer).step(optimizer)
    first, second = meter.allocations
    return {
        "state": loaded + sum(first),
        "temporaries": max(accumulate(second, initial=0)),
        "seconds": meter.seconds()[1],
    }


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _optimizers() -> list[Optimizer]:
    """Leaves out a container that only steps optimizers that were made before it."""
    found: list[Optimizer] = []
    covered: set[int] = set()
    for optimizer in (each for reference in _made if (each := reference()) is not None):
        if not (own := set(map(id, _parameters(optimizer)))) <= covered:
            found.append(optimizer)
            covered |= own
    return found
