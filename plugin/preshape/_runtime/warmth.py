"""What is kept about a stage's module from one schedule to the next."""

from __future__ import annotations

import os
import weakref
from collections.abc import MutableMapping

from torch import nn

from .._live.dynamic import Dynamism, default_dynamism
from .._live.prime import is_compiled
from .._native import call


class Warmth:
    """`handle` names pp/protocol's Warmth."""

    def __init__(self, module: nn.Module) -> None:
        self.handle, self.compiled = call("warmth", 0), is_compiled(module)
        self.dynamism = default_dynamism()
        weakref.finalize(self, _close, self.handle, os.getpid())

    def note(self, dynamism: Dynamism) -> None:
        self.dynamism = dynamism


def _close(handle: int, pid: int) -> None:
    if os.getpid() == pid:
        call("warmth", handle)


_known: MutableMapping[nn.Module, Warmth] = weakref.WeakKeyDictionary()


def warmth_of(module: nn.Module) -> Warmth:
    return _known.get(module) or _known.setdefault(module, Warmth(module))
