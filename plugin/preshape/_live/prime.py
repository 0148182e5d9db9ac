"""Runs a stage once on local data, so that all stages compile and allocate at the same time.

This is PyTorch's probe, with more put back afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._nesting import Flat, unflatten
from .._tensors import Layouts, TensorType
from . import parallel
from .arguments import Arguments
from .capture import Forward
from .key import modules_of
from .snapshot import Snapshot
from .watch import Watch

_COPIED_PARAMETER_BYTES = 1 << 28


def is_compiled(module: nn.Module) -> bool:
    return any(
        item._compiled_call_impl is not None
        or hasattr(item.forward, "_torchdynamo_orig_callable")
        or isinstance(item, torch._dynamo.OptimizedModule)
        for item in modules_of(module)
    )


def holds_integers(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def invent(
    layouts: Layouts, kinds: Sequence[TensorType], integers: Sequence[int]
) -> list[torch.Tensor]:
    """Values between -1 and 1 spread over a router's experts, and are valid if cast to indices."""
    generator = torch.Generator().manual_seed(0)

    def varied(shape: Sequence[int], dtype: torch.dtype, device: Any) -> torch.Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.sub_(0.5).mul_(1.8).to(device, dtype)

    def tensor(kind: TensorType, integer: int) -> torch.Tensor:
        if holds_integers(kind.dtype):
            return layouts.local(kind, partial(torch.full, fill_value=integer))
        return layouts.local(kind, torch.ones if kind.dtype == torch.bool else varied)

    return [layouts.wrap(tensor(*pair), pair[0]) for pair in zip(kinds, integers, strict=True)]


@dataclass
class Run:
    """One stage's priming run. Making it takes the copies, and `run` is all that communicates."""

    stage: Any
    forward: Forward
    received: Flat
    given: Arguments
    # On the last stage: the loss of its output, and whatever that may change.
    loss: Callable[[Any], torch.Tensor] | None
    loss_state: Any
    # Whether the schedule splits the backward, and whether stock PyTorch would have probed.
    retain_graph: bool
    probed: bool

    def __post_init__(self) -> None:
        self._modules = modules_of(self.stage.submod)
        for module in self._modules:
            if isinstance(module, parallel.FSDPModule):
                module.reshard()
        self._args, self._kwargs = self.given.map(_copy)
        roots = {"self": parallel.unwrap(self.stage.submod), "loss": self.loss_state}
        roots |= {"args": self.given.args, "kwargs": self.given.kwargs}
        self._snapshot = Snapshot(*roots.values())
        self._values = _Values(list(self._snapshot.tensors.values()))
        self._watch = Watch(roots)

    def run(self) -> None:
        device = torch.device(self.stage.device)
        accelerated = device.type not in ("cpu", "meta")
        parameters = parallel.trained_parameters(self._modules)
        with ExitStack() as stack:
            kind = device.type if accelerated else "cpu"
            stack.enter_context(torch.random.fork_rng([device] * accelerated, device_type=kind))
            stack.callback(self._put_back)
            stack.enter_context(parallel.gradients_set_aside(parameters))
            stack.enter_context(parallel.whole_iteration(self._modules))
            stack.callback(torch.clear_autocast_cache)
            try:
                self._forward_and_backward(parameters)
            except Exception:
                parallel.recover(self._modules)
                raise

    def _forward_and_backward(self, parameters: list[torch.Tensor]) -> None:
        args = unflatten(self.received) + self._args
        with torch.set_grad_enabled(self.stage.has_backward and torch.is_grad_enabled()):
            result = self.forward(self.stage.submod, args, self._kwargs)
            # A loss may call backward() itself, and an optimizer may step from these hooks.
            with _without_hooks(parameters):
                result = result if self.loss is None else self.loss(result)
        roots, inputs = _differentiable(result), _differentiable((args, self._kwargs))
        if roots and not inputs and is_compiled(self.stage.submod):
            inputs = _leaves_of(roots)
        if roots and inputs:
            with _without_hooks(inputs):
                seeds = [torch.zeros_like(root) for root in roots]
                torch.autograd.grad(roots, inputs, seeds, self.retain_graph, allow_unused=True)

    def _put_back(self) -> None:
        """All of the stage's own state, unless the run has also changed something beyond that.

        The two may be halves of one initialisation, so both then stay, as they do after the probe.
        """
        own = self._snapshot.holders()
        whole = all(
            change.tally or id(change.holder) in (self._values.copies if change.contents else own)
            for change in self._watch.changes()
        )
        if whole:
            self._snapshot.restore()
            self._values.restore(self._snapshot.tensors.values())
            return
        self._values.restore(self.stage.submod.buffers())
        if not self.probed:
            self._snapshot.restore_counters()


class _Values:
    """Copies of buffers, and of parameters while that is cheap."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        tensors = [t for t in tensors if not nn.parameter.is_lazy(t) and not t.is_inference()]
        size = sum(t.numel() * t.element_size() for t in tensors if isinstance(t, nn.Parameter))
        self.copies = {
            id(tensor): (tensor.data, tensor.data.clone())
            for tensor in tensors
            if (size <= _COPIED_PARAMETER_BYTES or not isinstance(tensor, nn.Parameter))
            and tensor.layout is torch.strided
            and 0 not in tensor.stride()
        }

    def restore(self, tensors: Any) -> None:
        for tensor in tensors:
            if id(tensor) in self.copies:
                data, value = self.copies[id(tensor)]
                if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
                    tensor.data = data if data.shape == value.shape else value
                tensor.data.copy_(value)


def _copy(_name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def _differentiable(tree: Any) -> list[torch.Tensor]:
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.requires_grad]


def _leaves_of(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters as the forward saw them, which under FSDP the module no longer holds."""
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return [node.variable for node in nodes if hasattr(node, "variable")]


@contextmanager
def _without_hooks(tensors: list[torch.Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for tensor in tensors:
            for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
                if hooks:
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
        yield
