"""Restores the stages' own state after priming: all of it, or none.

A change inside a stage and one outside it may be two halves of one initialisation. Undoing only the
first would repeat the second, so then both stay, exactly as they do after the stock probe.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from ..._live import parallel
from ..._live.arguments import Arguments
from ..._live.key import modules_of
from ..._live.snapshot import Snapshot
from ..host import Loss
from .values import TensorValues
from .watch import Watch, process_state

# The most objects to watch. A loss or a stage may lead to a whole data set, which takes too long.
_OBJECTS, _OBJECTS_PER_MODULE = 20_000, 50
_HOOKS = [name for name in vars(nn.Module()) if name.endswith("_hooks")]


class SavedState:
    def __init__(
        self, stages: list[nn.Module], given: list[Arguments], loss: Loss | None, hooks: list[Any]
    ) -> None:
        stages = [parallel.unwrap(stage) for stage in stages]
        self._modules = [module for stage in stages for module in modules_of(stage)]
        batch = [(each.args, each.kwargs) for each in given]
        own = [*stages, batch, loss and (*loss, getattr(loss.function, "__self__", None))]
        self._roots = [*own, hooks, *process_state()]
        self._limit = _OBJECTS + _OBJECTS_PER_MODULE * len(self._modules)
        self._frames = sys._current_frames()
        del self._frames[threading.get_ident()]
        parallel.register_first_call_hooks(self._modules)
        with parallel.as_sharded(self._modules):
            self._watch = Watch(self._roots, self._limit)
            self._snapshot = Snapshot(*own if self._watch.complete else ())
        self._buffers = [each for stage in stages for each in stage.buffers()]
        self._gradients = [(each, each.grad) for each in parallel.trained_parameters(self._modules)]
        self._tensors = [*self._snapshot.tensors.values()]
        self._tensors += [gradient for _, gradient in self._gradients if gradient is not None]
        self._values = TensorValues(self._buffers, self._tensors, self._watch.tensors)

    def run_callbacks(self, callbacks: Sequence[Callable[[], None]]) -> bool:
        """Returns False if they changed anything, since the trainer then does its own clean-up."""
        watch = None
        with suppress(Exception):
            watch = Watch(self._roots if callbacks else (), self._limit)
        for callback in callbacks:
            callback()
        with suppress(Exception):
            return watch is not None and not watch.changed() and not watch.written()
        return False

    def examine(self) -> tuple[bool, bool]:
        """Whether anything has changed, and whether all of that can be restored. It must be the
        stages' own, and out of other threads' reach."""
        with parallel.as_sharded(self._modules):
            holders = {id(holder) for holder in self._watch.changed()}
        # Whoever has added a hook keeps its handle, perhaps where nothing watches.
        hooks = {id(getattr(module, name, None)) for module in self._modules for name in _HOOKS}
        if not holders <= self._snapshot.holders() - hooks or parallel.has_wrappers(self._modules):
            return True, False
        if (tensors := self._values.changed()) is None:
            return True, False
        if not holders and not tensors:
            return any(each.grad is not gradient for each, gradient in self._gradients), True
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        shared = Watch((), self._limit, [*self._frames.values(), *frames.values()])
        return True, shared.complete and not any(map(shared.reaches, holders | tensors))

    def restore(self) -> None:
        with parallel.as_sharded(self._modules):
            self._snapshot.restore()
        self._values.restore(self._tensors)
        for parameter, gradient in self._gradients:
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def restore_buffers(self) -> None:
        self._values.restore(self._buffers)
