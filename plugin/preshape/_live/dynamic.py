"""Makes torch.compile treat some sizes as if it had already seen them change.

This feeds its automatic dynamic shapes, so `dynamic=` and the user's marks win.
`torch.compiler.config.dynamic_values` would override `dynamic=False`, and older versions lack it.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection
from typing import Any

import torch

from .._patches import Patches


class DynamicSizes:
    """In force until `patches` are undone. A compiler without the function is left alone."""

    def __init__(self, patches: Patches) -> None:
        self.sizes: Collection[int] = ()
        builder = sys.modules.get("torch._dynamo.variables.builder")
        self._record = getattr(builder, "process_automatic_dynamic", None)
        if self._record is not None:
            patches.set(builder, "process_automatic_dynamic", self._widened)

    def _widened(self, *args: Any, **kwargs: Any) -> Any:
        assert self._record is not None
        entry, config = self._record(*args, **kwargs), torch._dynamo.config
        if not (self.sizes and config.automatic_dynamic_shapes and config.assume_static_by_default):
            return entry
        entry = copy.copy(entry)
        entry.scalar = self._marked(entry.scalar)
        if isinstance(entry.size, tuple):
            entry.size = tuple(map(self._marked, entry.size))
        return entry

    def _marked(self, size: Any) -> Any:
        return torch._dynamo.pgo.auto_dynamic if type(size) is int and size in self.sizes else size
