"""Finds the Python state that a module holds, and can restore it or replace its tensors."""

from __future__ import annotations

import random
import types
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .describe import PLAIN
from .origin import is_platform

_MAX_ITEMS = 100_000
_MAX_OBJECT_DEPTH = 2


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


class Snapshot:
    """Records the containers and plain objects that `roots` hold, and restores them in place.

    Nothing is replaced by a copy, so aliases, bound methods and the compiler's guards still hold.
    """

    def __init__(self, *roots: Any) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self._saved: list[tuple[Any, list[Any]]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        for root in roots:
            self._walk(root, 0)

    def _walk(self, value: Any, depth: int) -> None:
        if type(value) in PLAIN or type(value) is str or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
            self._walk(vars(value), depth)
        elif isinstance(value, nn.Module):
            self._walk(vars(value), 0)
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._generators.append((value, value.getstate()))
        elif isinstance(value, dict | list | set | deque | tuple):
            if len(value) <= _MAX_ITEMS:
                contents = _contents(value)
                if not isinstance(value, tuple) and is_platform(type(value).__module__):
                    self._saved.append((value, contents))
                for item in contents:
                    self._walk(item, depth)
        elif depth < _MAX_OBJECT_DEPTH and not isinstance(value, type):
            plain = isinstance(value, types.SimpleNamespace | Namespace)
            if plain or not is_platform(type(value).__module__):
                self._walk(getattr(value, "__dict__", None), depth + 1)

    def holders(self) -> set[int]:
        """The ids of what restore() puts back."""
        return {id(holder) for holder, _ in (*self._saved, *self._generators)}

    def replace_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        def replaced(item: Any) -> Any:
            if type(item) is tuple:
                items = tuple(map(replaced, item))
                return item if all(a is b for a, b in zip(items, item, strict=True)) else items
            return convert(item) if id(item) in self.tensors else item

        for container, _ in self._saved:
            if isinstance(container, dict | list):
                items = container.items() if isinstance(container, dict) else enumerate(container)
                for key, item in list(items):
                    if (new := replaced(item)) is not item:
                        container[key] = new

    def restore(self) -> None:
        for container, contents in self._saved:
            now = _contents(container)
            if len(now) != len(contents) or any(
                a is not b for a, b in zip(now, contents, strict=True)
            ):
                _refill(container, contents)
        for generator, state in self._generators:
            if isinstance(generator, torch.Generator):
                if not torch.equal(generator.get_state(), state):
                    generator.set_state(state)
            elif generator.getstate() != state:
                generator.setstate(state)
