"""The memory and the time that the trainer's own optimizers take."""

from __future__ import annotations

import statistics
import weakref
from functools import wraps
from itertools import accumulate
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as global_hooks
from torch.utils._pytree import tree_leaves

from .meter import Meter, bytes_on

# On a CPU, Adam takes twice as long if the gradients are zero.
_GRADIENT = 1e-3
_TIMED_STEPS = 3
made: list[weakref.ref[Optimizer]] = []


def install() -> None:
    start = Optimizer.__init__

    @wraps(start)
    def noting(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        made.append(weakref.ref(self))

    Optimizer.__init__ = noting


def tensors() -> list[Any]:
    """The optimizers' parameters and state."""
    return tree_leaves([[_parameters(each), *each.state.values()] for each in _optimizers()])


def measure(device: torch.device, weights: list[torch.Tensor]) -> dict[str, Any] | None:
    """Steps on constant gradients, at a learning rate of zero and with no hooks. The trainer must
    not run again afterwards. `weights` are the stages'. Returns None if there is no optimizer."""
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
            is_trained = parameter.requires_grad
            parameter.grad = torch.full_like(parameter, _GRADIENT) if is_trained else None
    parameters = [parameter for each in optimizers for parameter in _parameters(each)]
    # An optimizer may step copies of the weights, as in float32, which then need gradients too.
    copies, loaded = (
        bytes_on(device, [*weights, *held]) - bytes_on(device, weights)
        for held in (parameters, tensors())
    )
    meter = Meter(device, counts_bytes=True)
    with meter.running():
        # The first step makes the state, and the others are like every later one.
        for _ in range(1 + _TIMED_STEPS):
            meter.mark()
            for optimizer in optimizers:
                type(optimizer).step(optimizer)
    first, second, *_ = meter.allocations
    return {
        "state": loaded + sum(first),
        "temporaries": copies + max(accumulate(second, initial=0)),
        "seconds": statistics.median(meter.seconds()[1:]),
    }


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _optimizers() -> list[Optimizer]:
    """Leaves out a container that only steps optimizers that were made before it."""
    found: list[Optimizer] = []
    covered: set[int] = set()
    for optimizer in (each for reference in made if (each := reference()) is not None):
        if not (own := set(map(id, _parameters(optimizer)))) <= covered:
            found.append(optimizer)
            covered |= own
    return found
