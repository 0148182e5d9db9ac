"""Puts a module's Python state back as it was, after a trace or a priming run."""

from __future__ import annotations

import functools
import gc
import random
import sys
import types
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake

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
            is_torch = isinstance(generator, torch.Generator)
            (generator.set_state if is_torch else generator.setstate)(state)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    numpy = sys.modules.get("numpy.random")
    python_state, numpy_state = random.getstate(), numpy and numpy.get_state()
    accelerated = device.type not in ("cpu", "meta")
    try:
        with torch.random.fork_rng(
            [device] if accelerated else [], device_type=device.type if accelerated else "cpu"
        ):
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.set_state(numpy_state)


def _holds_fake(value: Any, depth: int = 3) -> bool:
    if isinstance(value, torch.Tensor):
        return is_fake(value)
    if depth and type(value) in (tuple, list, dict) and len(value) <= _MAX_ITEMS:
        return any(_holds_fake(item, depth - 1) for item in _contents(value))
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


@contextmanager
def fakes_kept_out(shared: Iterable[Any]) -> Iterator[None]:
    """Takes fake tensors out of globals, closures and caches that were written to in the block.

    Such state is shared with code outside the model, so other changes to it are left alone.
    """

    def view(holder: Any) -> Any:
        if isinstance(holder, types.CellType):
            return {"cell_contents": holder.cell_contents}
        if isinstance(holder, functools._lru_cache_wrapper):
            return holder.cache_info().misses
        if isinstance(holder, list | set):
            return list(holder)
        return dict(holder if isinstance(holder, dict) else vars(holder))

    before = [(holder, view(holder)) for holder in shared]
    try:
        yield
    finally:
        for holder, old in before:
            new = view(holder)
            if isinstance(old, int):
                if new != old and any(map(_holds_fake, gc.get_referents(holder))):
                    holder.cache_clear()
            elif isinstance(old, list):
                if any(map(_holds_fake, new)):
                    _refill(holder, old)
            else:
                for key, value in new.items():
                    if value is not old.get(key) and (_holds_fake(value, 2) or _holds_fake(key)):
                        _reset(holder, key, old)


def _reset(holder: Any, key: Any, old: dict[Any, Any]) -> None:
    if isinstance(holder, dict):
        if key in old:
            holder[key] = old[key]
        else:
            del holder[key]
    elif key in old:
        setattr(holder, key, old[key])
    else:
        delattr(holder, key)
