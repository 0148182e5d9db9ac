"""Restores the stages' own state after priming: all of it, or none.

A change inside a stage and one outside it may be two halves of one initialisation. Undoing only the
first would repeat the second, so then both stay, exactly as they do after the stock probe.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence

from torch import nn

from ..._live import parallel
from ..._live.arguments import Arguments
from ..._live.key import modules_of
from ..._live.snapshot import Snapshot
from ..host import Loss
from .values import TensorValues
from .watch import Watch


class SavedState:
    def __init__(self, stages: list[nn.Module], given: list[Arguments], loss: Loss | None) -> None:
        stages = [parallel.unwrap(stage) for stage in stages]
        self._modules = [module for stage in stages for module in modules_of(stage)]
        batch = [(each.args, each.kwargs) for each in given]
        self._roots = [*stages, batch, loss and (*loss, getattr(loss.function, "__self__", None))]
        self._frames = sys._current_frames()
        del self._frames[threading.get_ident()]
        with parallel.as_sharded(self._modules):
            self._snapshot = Snapshot(*self._roots)
            self._watch = Watch(self._roots)
        self._buffers = [each for stage in stages for each in stage.buffers()]
        self._values = TensorValues(
            self._buffers, self._snapshot.tensors.values(), self._watch.tensors
        )

    def run_callbacks(self, callbacks: Sequence[Callable[[], None]]) -> bool:
        """Returns False if they changed anything, since the trainer then does its own clean-up."""
        watch = Watch(self._roots if callbacks else ())
        for callback in callbacks:
            callback()
        return not watch.changed() and not watch.written()

    def is_restorable(self) -> bool:
        """Whether all that has changed is the stages' own, and out of other threads' reach."""
        with parallel.as_sharded(self._modules):
            holders = {id(holder) for holder in self._watch.changed()}
        if not holders <= self._snapshot.holders() or parallel.has_wrappers(self._modules):
            return False
        if (tensors := self._values.changed()) is None:
            return False
        if not holders and not tensors:
            return True
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        shared = Watch((), [*self._frames.values(), *frames.values()])
        return shared.complete and not any(map(shared.reaches, holders | tensors))

    def restore(self) -> None:
        with parallel.as_sharded(self._modules):
            self._snapshot.restore()
        self._values.restore(self._snapshot.tensors.values())

    def restore_buffers(self) -> None:
        self._values.restore(self._buffers)
