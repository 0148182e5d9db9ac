"""Makes torch.compile treat some sizes as if it had already seen them change.

This feeds its automatic dynamic shapes, so `dynamic=` and the user's marks win.
`torch.compiler.config.dynamic_values` would override `dynamic=False`, and older versions lack it.
"""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._patches import Patches
from ..actions import CompileHint
from ..machine import Machine
from . import history
from .inputs import integer_ranges


class CompileHints:
    """The hints of one step. They are in force until `close`."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._patches = machine, Patches()
        self._hints: dict[int, tuple[CompileHint, history.CompileHistory]] = {}
        self._current: tuple[list[int], history.CompileHistory] | None = None
        if history.takes_hints():
            builder = sys.modules[history.BUILDER]
            self._record = getattr(builder, history.FUNCTION)
            self._patches.set(builder, history.FUNCTION, self._widened)

    def close(self) -> None:
        self._patches.undo()

    def add(self, hint: CompileHint, module: nn.Module) -> None:
        self._hints[hint.stage] = hint, history.history_of(module)

    def apply(self, stage: int, microbatch: int) -> None:
        """Call it before a forward. It also holds for the loss, which may be compiled too."""
        found = self._hints.get(stage)
        self._current = found and (found[0].dynamic[microbatch], found[1])

    def report_ranges(self, stage: int, received: Sequence[torch.Tensor]) -> None:
        """Tells the machine which integers are valid inputs, so that a later run can prime."""
        wanted = stage in self._hints and self._hints[stage][0].reads_ranges
        if wanted and (ranges := integer_ranges(received)):
            self._machine.call("saw_ranges", stage, json.dumps(ranges))

    def _widened(self, *args: Any, **kwargs: Any) -> Any:
        entry, config = self._record(*args, **kwargs), torch._dynamo.config
        if self._current is None:
            return entry
        sizes, known = self._current
        # The user's `dynamic=` shows only during a compile.
        if not (config.assume_static_by_default and config.automatic_dynamic_shapes):
            known.dynamism = "never" if config.assume_static_by_default else "always"
            return entry
        known.dynamism = "hinted"

        def marked(size: Any) -> Any:
            return torch._dynamo.pgo.auto_dynamic if type(size) is int and size in sizes else size

        entry = copy.copy(entry)
        entry.scalar = marked(entry.scalar)
        if isinstance(entry.size, tuple):
            entry.size = tuple(map(marked, entry.size))
        return entry
