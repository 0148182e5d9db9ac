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
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .origin import is_library, is_platform, package_of

_MAX_OBJECTS = 2_000_000
_MAX_ITEMS = 100_000
_MAX_BUFFER_BYTES = 1 << 20
_NUMBERS = (int, float)
_ATOMS = frozenset({*_NUMBERS, bool, complex, str, bytes, type(None), types.CodeType, torch.dtype})
# The platform's packages whose objects hold the user's state; the rest hold only their own.
_CONTAINERS = frozenset(
    [
        "builtins",
        "collections",
        "_collections",
        "itertools",
        "functools",
        "_functools",
        "types",
        "argparse",
        "queue",
        "_queue",
        "_thread",
        "random",
        "_random",
        "array",
        "numpy",
        "contextvars",
        "_contextvars",
        "_io",
        "weakref",
    ]
)
_HOOKS = frozenset(name for name in vars(nn.Module()) if name.endswith("hooks"))


@dataclass
class _Watched:
    holder: Any
    name: str
    view: Callable[[], list[Any]]
    before: list[Any]
    # Whether only a hook leads to it.
    observer: bool


@dataclass(frozen=True)
class Change:
    holder: Any
    name: str
    # Whether it is a tensor's contents, and whether a hook's tally, which nothing else depends on.
    contents: bool = False
    tally: bool = False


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
        return [type(value), *(hook for each in hooks if each for hook in each.values())]
    if isinstance(value, contextvars.ContextVar):
        return [value.get(None)]
    if isinstance(value, functools._lru_cache_wrapper):
        return [_hidden_state(value), value.__wrapped__]
    return [_hidden_state(value), *gc.get_referents(value)]


def _members(owner: Any) -> list[Any]:
    return [value for name, value in list(vars(owner).items()) if not name.startswith("__")]


class Watch:
    """Follows references, and the globals that the user's code names. Unless it is `following()`, a
    library's globals are not watched."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._watched: list[_Watched] = []
        self._tensors: list[tuple[torch.Tensor, str, int]] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._scopes: dict[int, tuple[Any, str, set[str]]] = {}
        self._pending = deque(roots.items())
        self._hooks: list[tuple[str, Any]] = []
        self._observing = False
        self._complete = True
        self._walk()
        self._observing = True
        self._pending.extend(self._hooks)
        self._walk()
        self._random = self._random_state()

    def changes(self) -> list[Change]:
        found = [] if self._complete else [Change(None, "more state than can be watched")]
        for each in self._watched:
            now = each.view()
            if len(now) == len(each.before) and all(map(operator.is_, now, each.before)):
                continue
            pairs = [pair for pair in zip(each.before, now, strict=False) if not _is_same(*pair)]
            if pairs or len(now) != len(each.before):
                counts = all(type(item) in (*_NUMBERS, bytes) for pair in pairs for item in pair)
                tally = each.observer and counts and (bool(pairs) or type(each.holder) is list)
                found.append(Change(each.holder, self._name(each, now), tally=tally))
        for tensor, name, version in self._tensors:
            if tensor._version != version:
                found.append(Change(tensor, name, contents=True))
        return found

    def effects(self, was_written: Callable[[torch.Tensor], bool]) -> list[str]:
        """The names of all that has changed, the global random generators included."""
        names = [change.name for change in self.changes()]
        names += [name for tensor, name, _ in self._tensors if was_written(tensor)]
        if self._random != self._random_state():
            names.append("the random generator of Python or NumPy")
        return [name.encode(errors="replace").decode()[-80:] for name in dict.fromkeys(names)]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Also watches the globals of each function that runs in the block, from its first call."""
        met: set[types.CodeType] = set()

        def on_call(frame: types.FrameType, event: str, _: Any) -> None:
            if event != "call" or frame.f_code in met:
                return
            met.add(frame.f_code)
            if (
                not is_platform(frame.f_globals.get("__name__"))
                and frame.f_code.co_name != "<module>"
            ):
                with (
                    torch._C.DisableTorchFunction(),
                    torch.utils._python_dispatch._disable_current_modes(),
                ):
                    self._add_code(frame.f_code, frame.f_globals)
                    self._walk()

        sys.setprofile(on_call)
        try:
            yield
        finally:
            sys.setprofile(None)

    @staticmethod
    def _random_state() -> Any:
        numpy = sys.modules.get("numpy.random")
        return random.getstate(), numpy and (numpy.get_state()[1].tobytes(), numpy.get_state()[2:])

    @staticmethod
    def _name(each: _Watched, now: list[Any]) -> str:
        if not isinstance(each.holder, dict):
            return each.name
        old, new = (dict(zip(v[::2], v[1::2], strict=True)) for v in (each.before, now))
        keys = [key for key in old | new if not _is_same(old.get(key, each), new.get(key, each))]
        return f"{each.name}.{keys[0]}" if keys and type(keys[0]) is str else each.name

    def _watch(self, holder: Any, name: str, view: Callable[[], list[Any]]) -> list[Any]:
        self._watched.append(_Watched(holder, name, view, view(), self._observing))
        return self._watched[-1].before

    def _walk(self) -> None:
        while self._pending or self._look_up_names():
            name, value = self._pending.popleft()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            if len(self._seen) == _MAX_OBJECTS:
                self._complete = False
                return self._pending.clear()
            self._seen[id(value)] = value
            self._add(name, value)

    def _add(self, name: str, value: Any) -> None:
        kind: Any = type(value)
        if kind is types.FunctionType:
            return self._add_function(name, value)
        if issubclass(kind, type | types.ModuleType):
            return self._add_namespace(value)
        package = package_of(kind.__module__)
        known = issubclass(kind, nn.Module | torch.Tensor | torch.Generator)
        if is_platform(package) and package not in _CONTAINERS and not known:
            return
        if kind is functools._lru_cache_wrapper and is_library(value.__module__):
            return
        if issubclass(kind, torch.Tensor) and not isinstance(value, nn.UninitializedParameter):
            with suppress(RuntimeError):  # A tensor made under inference mode has no version.
                self._tensors.append((value, name, value._version))
        if kind in (dict, list, set, tuple, deque) and len(value) > _MAX_ITEMS:
            self._watch(value, name, lambda: [len(value)])
            return
        with suppress(AttributeError, TypeError):
            self._pending.append((name, kind.__getattribute__(value, "__dict__")))
        self._pending.append((name, kind))
        parts = self._watch(value, name, functools.partial(_view, value))
        if kind is types.CellType:  # It may hold a name for getattr.
            self._names.update(part for part in parts if type(part) is str)
        if not issubclass(kind, dict):
            return self._pending.extend((name, part) for part in parts)
        for key, part in zip(parts[::2], parts[1::2], strict=True):
            if type(key) is not str or key in ("_modules", "_parameters", "_buffers"):
                self._pending.append((name, part))
            elif key in _HOOKS and not self._observing:
                self._hooks.append((f"{name}.{key}", part))
            elif not key.startswith("__composable_api"):
                self._pending.append((f"{name}.{key}", part))

    def _add_function(self, name: str, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if is_platform(module):
            return self._pending.append((name, getattr(function, "__wrapped__", None)))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._pending.extend(cells)
        parts = (function.__defaults__, function.__kwdefaults__, vars(function))
        self._pending.extend((function.__name__, part) for part in parts)
        if not is_library(module):
            self._add_code(function.__code__, function.__globals__)

    def _add_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        names = _names_in(code)
        self._names |= names
        self._add_slots(scope, "", set(), names)
        self._pending.extend((name, sys.modules.get(name)) for name in names)

    def _add_namespace(self, owner: Any) -> None:
        for base in owner.__mro__ if isinstance(owner, type) else (owner,):
            home = base.__module__ if isinstance(base, type) else vars(base).get("__name__")
            if not is_platform(home) and not is_library(home) and id(base) not in self._scopes:
                self._scopes[id(base)] = base, f"{base.__name__}.", set()
                self._watch(None, base.__name__, functools.partial(_members, base))

    def _add_slots(self, scope: Any, prefix: str, done: set[str], names: set[str]) -> None:
        new = sorted(
            name for name in names - done if not name.startswith("__") or name == "__call__"
        )
        done.update(names)
        for name in new:
            if name in scope:
                self._pending.append((prefix + name, scope[name]))
        if new:
            self._watch(None, prefix.rstrip(".") or "a global", lambda: [scope.get(n) for n in new])

    def _look_up_names(self) -> bool:
        """Of a class or a module, only the members that some code mentions are followed."""
        for owner, prefix, done in self._scopes.values():
            self._add_slots(vars(owner), prefix, done, self._names | {"forward", "__call__"})
        return bool(self._pending)
