"""Runs a stage once on local data, so that all stages compile and allocate at the same time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from .._native import Error
from .._tensors import Layouts, Spec, outputs_of
from . import parallel
from .arguments import Arguments
from .capture import Forward
from .key import modules_of
from .snapshot import Snapshot, random_state_kept

_COPIED_PARAMETER_BYTES = 1 << 28


def is_worthwhile(stage: Any) -> bool:
    """Whether a stage's first call costs more than its later ones."""
    return torch.device(stage.device).type != "cpu" or any(
        module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        or isinstance(module, torch._dynamo.OptimizedModule)
        for module in modules_of(stage.submod)
    )


def received_sample(
    stage: Any, specs: list[Spec], sample: Sequence[torch.Tensor] | None
) -> tuple[torch.Tensor, ...] | None:
    """None if the stage would have to run on invented indices."""
    layouts = Layouts(stage)
    if sample is None:
        dtypes = [getattr(torch, spec["dtype"]) for spec in specs]
        if not all(d.is_floating_point or d.is_complex or d == torch.bool for d in dtypes):
            return None
        # Zeros are valid indices if a model casts them, and a mask of ones selects something.
        tensors = [
            layouts.make(s, torch.ones if s["dtype"] == "bool" else torch.zeros) for s in specs
        ]
    else:
        tensors = [
            item.detach().to(stage.device, copy=True, memory_format=torch.contiguous_format)
            for item in sample
        ]
    return tuple(
        tensor.requires_grad_(spec["gradient"]) for tensor, spec in zip(tensors, specs, strict=True)
    )


def prime(
    stage: Any,
    forward: Forward,
    received: tuple[torch.Tensor, ...],
    given: Arguments,
    loss: Callable[[Any], torch.Tensor] | None,
    loss_state: Any,
) -> None:
    """`loss` is given on the last stage, and `loss_state` is whatever it may change."""

    def copy(_name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone().requires_grad_(value.requires_grad)

    modules = modules_of(stage.submod)
    parameters = parallel.trained_parameters(modules)
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(torch.device(stage.device)))
        for module in modules:
            if isinstance(module, parallel.FSDPModule):
                module.reshard()
        snapshot = Snapshot(parallel.unwrap(stage.submod), given.args, given.kwargs, loss_state)
        stack.callback(snapshot.restore)
        stack.callback(_value_keeper(stage, list(snapshot.tensors.values())))
        stack.enter_context(parallel.gradients_set_aside(parameters))
        for parameter in parameters:
            # An optimizer may step from these hooks.
            if hooks := parameter._post_accumulate_grad_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        stack.enter_context(parallel.whole_iteration(modules))
        stack.callback(torch.clear_autocast_cache)

        args, kwargs = given.map(copy)
        result = forward(stage.submod, received + args, kwargs)
        roots = outputs_of(result) if loss is None else (loss(result),)
        roots = tuple(t for t in roots if isinstance(t, torch.Tensor) and t.requires_grad)
        if stage.has_backward and roots:
            torch.autograd.backward(roots, [torch.zeros_like(root) for root in roots])


def _value_keeper(stage: Any, tensors: list[torch.Tensor]) -> Callable[[], None]:
    """Copies buffers, and parameters while that is cheap. Larger ones are only watched."""
    size = sum(t.numel() * t.element_size() for t in tensors if isinstance(t, nn.Parameter))
    copied, watched = [], []
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter) and size > _COPIED_PARAMETER_BYTES:
            watched.append((tensor, tensor._version))
        elif not tensor.is_inference() and 0 not in tensor.stride():
            copied.append((tensor, tensor.detach().clone()))

    def restore() -> None:
        for tensor, value in copied:
            if tensor.shape != value.shape:
                tensor.data = value
            else:
                tensor.data.copy_(value)
        if any(tensor._version != version for tensor, version in watched):
            raise Error(
                f"preshape: the forward of stage {stage.stage_index} changes its own parameters, "
                "which priming cannot undo; set PRESHAPE_PRIME=0 and start again"
            )

    return restore
