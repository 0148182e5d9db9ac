"""Notices changes to the state that a forward can reach. It restores nothing.

It goes by the garbage collector's view of each object, and not by a list of kinds of state.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import gc
import operator
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..._live.origin import is_library, is_platform, package_of

_MAX_ITEMS = 100_000
_MAX_BUFFER_BYTES = 1 << 20
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), types.CodeType, torch.dtype})
# The platform's packages whose objects hold the user's state; the rest hold only their own.
_CONTAINERS = frozenset(
    name
    for package in ("collections", "contextvars", "functools", "queue", "random", "weakrefset")
    for name in (package, f"_{package}")
) | {"_io", "_thread", "argparse", "array", "builtins", "itertools", "numpy", "types", "weakref"}
_KNOWN = (nn.Module, torch.Tensor, torch.Generator, torch.optim.Optimizer, threading.Event)


def _is_same(left: Any, right: Any) -> bool:
    return left is right or (type(left) in _ATOMS and type(left) is type(right) and left == right)


def _names_in(code: types.CodeType) -> set[str]:
    names = {*code.co_names, *(item for item in code.co_consts if type(item) is str)}
    return names.union(*(_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def _hidden_state(value: Any) -> Any:
    """What an object of the platform keeps outside its references."""
    if isinstance(value, functools._lru_cache_wrapper):
        return value.cache_info().misses
    if isinstance(value, types.GeneratorType):
        return value.gi_frame and value.gi_frame.f_lasti
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if package_of(type(value).__module__) == "numpy" and hasattr(value, "state"):
        return repr(value.state)
    if hasattr(type(value), "__next__") or isinstance(value, random.Random):
        head = object.__basicsize__
        return ctypes.string_at(id(value) + head, type(value).__basicsize__ - head)
    with suppress(TypeError, ValueError, BufferError), memoryview(value) as memory:
        return memory.tobytes() if memory.nbytes <= _MAX_BUFFER_BYTES else None
    return value.qsize() if type(value).__name__ == "SimpleQueue" else None


def _view(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for item in list(dict.items(value)) for part in item]
    if isinstance(value, torch.Tensor):
        hooks = (value._backward_hooks, value._post_accumulate_grad_hooks)
        return [
            type(value),
            value.requires_grad,
            *(hook for each in hooks if each for hook in each.values()),
        ]
    if isinstance(value, contextvars.ContextVar):
        return [value.get(None)]
    if isinstance(value, functools._lru_cache_wrapper):
        return [_hidden_state(value), value.__wrapped__]
    return [_hidden_state(value), *gc.get_referents(value)]


def _members(owner: Any) -> list[Any]:
    return [value for name, value in list(vars(owner).items()) if not name.startswith("__")]


def process_state() -> list[Any]:
    """The platform's globals that a forward may change, and that no reference leads to."""
    hooks = [each for name, each in vars(nn.modules.module).items() if name.startswith("_global_")]
    numpy = sys.modules.get("numpy.random")
    return [hooks, random.random.__self__, numpy and numpy.get_bit_generator()]  # type: ignore[attr-defined]


class Watch:
    """Follows references from `roots` and from the `frames` of other threads, and the globals that
    the user's code names. A library's globals are not watched. Beyond `limit` objects, it takes
    everything to have changed."""

    def __init__(
        self, roots: Iterable[Any], limit: int, frames: Iterable[types.FrameType | None] = ()
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.complete = True
        # Each holder, a function that lists what it holds, and that list at the start.
        self._watched: list[tuple[Any, Callable[[], list[Any]], list[Any]]] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = {"forward", "__call__"}
        self._scopes: dict[int, tuple[Any, set[str]]] = {}
        self._pending = deque(roots)
        for frame in frames:
            while frame is not None:
                self._pending.extend(list(frame.f_locals.values()))
                if not is_platform(frame.f_globals.get("__name__")):
                    self._add_code(frame.f_code, frame.f_globals)
                frame = frame.f_back
        self._walk(limit)
        self._versions = _versions(self.tensors)

    def reaches(self, identity: int) -> bool:
        return identity in self._seen

    def changed(self) -> list[Any]:
        """The objects that hold something else now. None stands for a global or a class."""
        found: list[Any] = [] if self.complete else [None]
        for holder, view, before in self._watched:
            now = view()
            same = len(now) == len(before) and (
                all(map(operator.is_, now, before)) or all(map(_is_same, now, before))
            )
            if not same:
                found.append(holder)
        return found

    def written(self) -> bool:
        """Whether autograd knows of a write to one of the tensors."""
        return _versions(self.tensors) != self._versions

    def _watch(self, holder: Any, view: Callable[[], list[Any]]) -> list[Any]:
        self._watched.append((holder, view, before := view()))
        return before

    def _walk(self, limit: int) -> None:
        while self._pending or self._look_up_names():
            value = self._pending.popleft()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            if len(self._seen) == limit:
                self.complete, self._watched, self.tensors = False, [], []
                return
            self._seen[id(value)] = value
            self._add(value)

    def _add(self, value: Any) -> None:
        kind: Any = type(value)
        if kind is types.FunctionType:
            return self._add_function(value)
        if issubclass(kind, type | types.ModuleType):
            return self._add_namespace(value)
        package = package_of(kind.__module__)
        if is_platform(package) and package not in _CONTAINERS and not issubclass(kind, _KNOWN):
            return
        if kind is functools._lru_cache_wrapper and is_library(value.__module__):
            return
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
        if kind in (dict, list, set, tuple, deque) and len(value) > _MAX_ITEMS:
            self._watch(value, lambda: [len(value)])
            return
        with suppress(AttributeError, TypeError):
            self._pending.append(kind.__getattribute__(value, "__dict__"))
        self._pending.append(kind)
        parts = self._watch(value, functools.partial(_view, value))
        if kind is types.CellType:  # It may hold a name for getattr.
            self._names.update(part for part in parts if type(part) is str)
        if not issubclass(kind, dict):
            return self._pending.extend(parts)
        for key, part in zip(parts[::2], parts[1::2], strict=True):
            # fully_shard keeps its own state under such names.
            if type(key) is not str or not key.startswith("__composable_api"):
                self._pending.append(part)

    def _add_function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if is_platform(module):
            return self._pending.append(getattr(function, "__wrapped__", None))
        self._pending.extend(function.__closure__ or ())
        self._pending.extend((function.__defaults__, function.__kwdefaults__, vars(function)))
        if not is_library(module):
            self._add_code(function.__code__, function.__globals__)

    def _add_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        names = _names_in(code)
        self._names |= names
        self._add_slots(scope, set(), names)
        self._pending.extend(map(sys.modules.get, names))

    def _add_namespace(self, owner: Any) -> None:
        for base in owner.__mro__ if isinstance(owner, type) else (owner,):
            home = base.__module__ if isinstance(base, type) else vars(base).get("__name__")
            if not is_platform(home) and not is_library(home) and id(base) not in self._scopes:
                self._scopes[id(base)] = base, set()
                self._watch(None, functools.partial(_members, base))

    def _add_slots(self, scope: Any, done: set[str], names: set[str]) -> None:
        new = [name for name in names - done if not name.startswith("__") or name == "__call__"]
        done.update(names)
        if new:
            self._pending.extend(self._watch(None, lambda: [scope.get(name) for name in new]))

    def _look_up_names(self) -> bool:
        """Of a class or a module, only the members that some code mentions are followed."""
        for owner, done in self._scopes.values():
            self._add_slots(vars(owner), done, self._names)
        return bool(self._pending)


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return [t._version for t in tensors if not nn.parameter.is_lazy(t) and not t.is_inference()]
