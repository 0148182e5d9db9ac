"""Makes the calls of the trainer's probe on this rank's stages, with no wait for other stages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves

from ..._live import parallel
from ..._live.key import modules_of
from ..._native import Error, call
from ..._nesting import Flat, flatten, unflatten
from ..._tensors import Layouts, type_of
from ..actions import Prime
from ..codec import Payload
from ..host import Host, Loss, Stage, Step
from .backward import compile_backward, compiled_functions
from .inputs import integer_ranges, invent
from .replicas import Replicas, no_collectives
from .state import SavedState


class Priming(Protocol):
    """Performs the Prime actions up to a FinishPriming. PrimeRun documents the methods."""

    def forward(
        self, stage: Stage, layouts: Layouts, action: Prime, is_last: bool
    ) -> tuple[Payload | None, list[int]]: ...

    def finish(self) -> tuple[SavedState | None, bool]: ...

    def close(self) -> None: ...


class PrimeRun:
    """As in the probe, each stage's forward runs in turn, and then their backwards in reverse."""

    def __init__(self, host: Host, step: Step, stages: Sequence[Stage], first: Prime) -> None:
        self._host, self._step, self._replaces_probe = host, step, first.replaces_probe
        self._modules = modules = [item for stage in stages for item in modules_of(stage.module)]
        self._parameters = parallel.trained_parameters(modules)
        self._replicas = Replicas(stages if first.with_replicas else (), step.training)
        self._callbacks = host.probe_callbacks() if first.replaces_probe else []
        self._runs_backward = step.training and (host.probes_backward or first.forced)
        self._loss = step.loss(first.microbatch) if self._runs_backward else None
        self._backwards: list[tuple[Stage, Callable[[], None]]] = []
        self._refused: list[str] = []
        self._state: SavedState | None = None
        self._stack = ExitStack()
        self._possible = first.with_replicas or parallel.can_run_alone(modules)
        if not self._possible:
            return
        if first.restores:
            given = [step.given[stage.index][first.microbatch] for stage in stages]
            with suppress(Exception):  # The state then stays as after a probe.
                self._state = SavedState(
                    [s.module for s in stages], given, self._loss, step.hooks()
                )
        with ExitStack() as stack:
            if first.forced:
                stack.enter_context(parallel.gradients_set_aside(self._parameters))
            if not first.with_replicas:
                stack.enter_context(parallel.without_peers(modules))
                self._refused = stack.enter_context(no_collectives())
            if first.replaces_probe:
                # The probe's clean-up would drop the gradients that FSDP has accumulated.
                cleaning = stack.enter_context(ExitStack())
                stack.enter_context(host.probing())
                stack.callback(
                    cleaning.enter_context, parallel.gradients_set_aside(self._parameters)
                )
            stack.enter_context(forked_random_state(stages[0].device))
            syncs = first.replaces_probe and host.probes_backward
            stack.enter_context(parallel.whole_iteration(modules, syncs))
            stack.callback(torch.clear_autocast_cache)
            self._stack = stack.pop_all()

    def forward(
        self, stage: Stage, layouts: Layouts, action: Prime, is_last: bool
    ) -> tuple[Payload | None, list[int]]:
        """Returns the outputs' types, or None after a failure, and a valid value for each."""
        outputs, integers = None, []

        def work() -> None:
            nonlocal outputs, integers
            args, kwargs = self._step.given[stage.index][action.microbatch].map(_detached)
            args = self._received(layouts, action) + args
            with torch.set_grad_enabled(self._step.training and torch.is_grad_enabled()):
                result = stage.run(stage.module, args, kwargs)
            flat = Flat(()) if is_last else flatten(result)
            signature = [type_of(tensor, self._step.training) for tensor in flat.tensors]
            ranges = integer_ranges(flat.tensors) or [[0, 0]] * len(signature)
            outputs, integers = Payload(signature, flat.structure), [least for least, _ in ranges]
            returned, loss = (result, self._loss) if is_last else (flat.tensors, None)
            backward = partial(
                self._backward, stage, returned, loss, differentiable((args, kwargs))
            )
            self._backwards.append((stage, backward))

        count = len(self._backwards)
        if self._possible and self._call(stage, work):
            return outputs, integers
        del self._backwards[count:]
        return None, []

    def finish(self) -> tuple[SavedState | None, bool]:
        """Returns the earlier state if it has changed, and whether all replicas can restore it."""
        while self._backwards and self._step.training:
            self._call(*self._backwards.pop())
        self._backwards.clear()
        self.close()
        state, changed, restorable = self._state, True, False
        if state is None:
            for callback in self._callbacks:
                callback()
        # Ranks that the replicas cannot ask may hold a part of the state.
        elif state.run_callbacks(self._callbacks) and not self._replicas.used_other_groups():
            with suppress(Exception):
                changed, restorable = state.examine()
        restorable = self._replicas.gather(str(restorable)) == ["True"]
        if state is not None and not restorable and not self._replaces_probe:
            state.restore_buffers()
        return state if changed else None, restorable

    def close(self) -> None:
        """Also ends a run that an exception has interrupted."""
        self._stack.close()

    def _call(self, stage: Stage, work: Callable[[], None]) -> bool:
        failure = self._replicas.call(work)
        if failure is not None:
            parallel.recover(modules_of(stage.module))
            if not self._refused:
                call("warn", f"stage {stage.index} could not be primed: {failure}")
        return failure is None

    def _received(self, layouts: Layouts, action: Prime) -> tuple[Any, ...]:
        if action.received is None:
            raise Error("preshape: an earlier stage failed")
        signature, structure = action.received
        if action.uses_sample:
            copy = {"copy": True, "memory_format": torch.contiguous_format}
            tensors = [
                t.detach().to(layouts.device, **copy) for t in self._step.samples[action.stage]
            ]
        else:
            tensors = invent(layouts, signature, action.integers)
        for tensor, each in zip(tensors, signature, strict=True):
            tensor.requires_grad_(each.gradient)
        return unflatten(Flat(tensors, structure))

    def _backward(
        self, stage: Stage, result: Any, loss: Loss | None, inputs: list[torch.Tensor]
    ) -> None:
        if loss is not None:
            # A loss may call backward() itself, and an optimizer may step from these hooks.
            with _without_hooks(self._parameters), parallel.gradients_set_aside(self._parameters):
                result = loss(result)
        roots = differentiable(result)
        functions = compiled_functions(roots)
        retain_graph = stage.index > 0 and self._host.splits_backward()
        if roots and inputs and self._runs_backward:
            seeds = [torch.zeros_like(root) for root in roots]
            torch.autograd.grad(roots, inputs, seeds, retain_graph, allow_unused=True)
        compile_backward(functions, retain_graph)


def forked_random_state(device: torch.device) -> Any:
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([], device_type="cpu")
    return torch.random.fork_rng([device], device_type=device.type)


def _detached(_name: str, value: Any) -> Any:
    needs_gradient = isinstance(value, torch.Tensor) and value.requires_grad
    return value.detach().requires_grad_() if needs_gradient else value


def differentiable(tree: Any) -> list[torch.Tensor]:
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.requires_grad]


@contextmanager
def _without_hooks(tensors: list[torch.Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for tensor in tensors:
            for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
                if hooks:
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
        yield
