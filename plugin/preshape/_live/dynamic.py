"""Makes torch.compile treat some sizes as if it had already seen them change.

This feeds its automatic dynamic shapes, so `dynamic=` and the user's marks win.
`torch.compiler.config.dynamic_values` would override `dynamic=False`, and older versions lack it.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Collection
from enum import IntEnum
from typing import Any

import torch

from .._patches import Patches

Dynamism = IntEnum("Dynamism", "CUED AUTOMATIC NEVER ALWAYS", start=0)
_BUILDER, _FUNCTION = "torch._dynamo.variables.builder", "process_automatic_dynamic"


def default_dynamism() -> Dynamism:
    return Dynamism.CUED if hasattr(sys.modules.get(_BUILDER), _FUNCTION) else Dynamism.AUTOMATIC


class DynamicSizes:
    """In force until `patches` are undone."""

    def __init__(self, patches: Patches) -> None:
        self.cue((), lambda _: None)
        if default_dynamism() == Dynamism.CUED:
            self._record = getattr(sys.modules[_BUILDER], _FUNCTION)
            patches.set(sys.modules[_BUILDER], _FUNCTION, self._widened)

    def cue(self, sizes: Collection[int], note: Callable[[Dynamism], None]) -> None:
        """`note` is told what the user has asked for, which shows only during a compile."""
        self._sizes, self._note = sizes, note

    def _widened(self, *args: Any, **kwargs: Any) -> Any:
        entry, config = self._record(*args, **kwargs), torch._dynamo.config
        if not (config.assume_static_by_default and config.automatic_dynamic_shapes):
            self._note(Dynamism.NEVER if config.assume_static_by_default else Dynamism.ALWAYS)
            return entry
        self._note(Dynamism.CUED)
        entry = copy.copy(entry)
        entry.scalar = self._marked(entry.scalar)
        if isinstance(entry.size, tuple):
            entry.size = tuple(map(self._marked, entry.size))
        return entry

    def _marked(self, size: Any) -> Any:
        return torch._dynamo.pgo.auto_dynamic if type(size) is int and size in self._sizes else size
