"""Enables preshape when torch.distributed.pipelining is imported, and so not in other processes."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PIPELINING = "torch.distributed.pipelining"


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _PIPELINING:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_enable(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            _enable()

        loader.exec_module = execute_and_enable
        return spec


def _enable() -> None:
    from ._runtime import hooks

    hooks.follow_environment()


def install() -> None:
    if _PIPELINING in sys.modules:
        _enable()
    else:
        sys.meta_path.insert(0, _Finder())
