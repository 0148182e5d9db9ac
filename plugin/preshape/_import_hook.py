"""Enables preshape when torch.distributed.pipelining is imported, and so not in other processes."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PIPELINING = "torch.distributed.pipelining"


class _Finder:
    """It stays until the module has run, since a program may look for it without importing it."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _PIPELINING or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_enable(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
            _enable()

        loader.exec_module = execute_and_enable
        return spec


def _enable() -> None:
    from ._api import runtime

    if (hooks := runtime()) is not None:
        hooks.follow_environment()


def install() -> None:
    if _PIPELINING in sys.modules:
        _enable()
    else:
        sys.meta_path.insert(0, _Finder())
