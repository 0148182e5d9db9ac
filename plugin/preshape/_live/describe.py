"""Describes Python values, and the code that they can reach, as text for a cache key.

The text holds no address, path or weight, so it is the same in every process that runs the same
model. Code is found without running it: from each function to the globals that it names, and from
each class to the methods whose names any reached function mentions.
"""

from __future__ import annotations

import enum
import functools
import sys
import types
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from .origin import is_library, is_platform, package_of

PLAIN = frozenset({int, float, bool, complex, type(None), torch.dtype, torch.Size, range})
_MAX_ITEMS = 4096
_MAX_DEPTH = 6
# transformers' notes on where a model came from, which say nothing about its shapes.
PROVENANCE = frozenset({"_name_or_path", "name_or_path", "_commit_hash", "_original_object_hash"})


@functools.lru_cache(maxsize=256)
def _type_text(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{dtype}{tuple(shape)}"


def describe_tensor(tensor: torch.Tensor) -> str:
    if type(tensor) is nn.Parameter:
        return _type_text(tensor.dtype, tensor.shape)
    if isinstance(tensor, nn.parameter.UninitializedTensorMixin):
        return "lazy"
    text = f"{tensor.dtype}{tuple(tensor.shape)}"
    return f"{text}{tensor.placements}" if isinstance(tensor, DTensor) else text


def _code_text(code: types.CodeType, names: set[str]) -> str:
    names.update(code.co_names)
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            constants.append(_code_text(constant, names))
        elif isinstance(constant, frozenset):
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
            if isinstance(constant, str) and constant.isidentifier():
                names.add(constant)
    return f"{code.co_code.hex()}{code.co_names}{code.co_varnames}{constants}"


class Describer:
    """Each function is described once, when first met, so a counter in a closure causes no miss."""

    def __init__(self) -> None:
        self.code: defaultdict[str, list[str]] = defaultdict(list)
        self._functions: dict[Any, str] = {}
        self._pending: deque[tuple[types.FunctionType, str | None]] = deque()
        self._names = {"forward", "__call__"}
        self._namespaces: dict[Any, set[str]] = {}
        self._objects: dict[int, tuple[Any, str]] = {}
        # While describing what a library's function refers to: that function's module.
        self._library: str | None = None

    def value(self, value: Any, depth: int = 0) -> str:
        kind = type(value)
        if kind in PLAIN:
            return repr(value)
        if kind is str:
            return "path" if value.startswith("/") and len(value) > 1 else repr(value)
        if known := self._objects.get(id(value)):
            return known[1]
        if isinstance(value, torch.Tensor):
            return f"{describe_tensor(value)}{value.requires_grad}"
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, type | types.ModuleType):
            return self.namespace(value)
        if depth > _MAX_DEPTH:
            return kind.__qualname__
        self._objects[id(value)] = (value, "cycle")
        text = self._object(value, depth + 1)
        self._objects[id(value)] = (value, text)
        return text

    def namespace(self, owner: Any) -> str:
        """Names a class or a module, and keeps it to look up the names that code mentions."""
        if owner not in self._namespaces:
            is_class = isinstance(owner, type)
            for base in owner.__mro__ if is_class else (owner,):
                home = base.__module__ if is_class else base.__name__
                if not is_platform(home) and self._is_near(home):
                    self._namespaces.setdefault(base, set())
        return owner.__name__

    def finish(self) -> None:
        """Describes all the code that the values so far can reach."""
        while True:
            while self._pending:
                self._describe_function(*self._pending.popleft())
            if not (self._look_up_names() or self._look_up_operators()):
                break
        self._library = None
        self._objects.clear()

    @contextmanager
    def _within(self, library: str | None) -> Iterator[None]:
        outer, self._library = self._library, library
        yield
        self._library = outer

    def _is_near(self, module: str) -> bool:
        """A library is followed within one file; its version stands for the rest of it."""
        if not is_library(module):
            return True
        package = package_of(module)
        self.code[f"version of {package}"] = [str(getattr(sys.modules[package], "__version__", ""))]
        return self._library is None or self._library == module

    def _object(self, value: Any, depth: int) -> str:
        name = type(value).__qualname__
        if isinstance(value, dict | tuple | list | set | frozenset | deque):
            if len(value) > _MAX_ITEMS:
                return f"{name}[{len(value)}]"
            if isinstance(value, dict):
                return self._items(value, depth)
            items = [self.value(item, depth) for item in value]
            return f"[{','.join(sorted(items) if isinstance(value, set | frozenset) else items)}]"
        if isinstance(value, types.MethodType):
            return self.value((value.__func__, value.__self__), depth)
        if isinstance(value, functools.partial):
            return self.value((value.func, value.args, value.keywords), depth)
        if isinstance(value, property):
            return self.value(value.fget, depth)
        if isinstance(value, staticmethod | classmethod):
            return self.value(value.__func__, depth)
        if isinstance(value, functools.cached_property):
            return self.value(value.func, depth)
        if isinstance(value, functools._lru_cache_wrapper):
            return self.value(value.__wrapped__, depth)
        if isinstance(value, nn.Module):
            # Libraries wrap a function in a module of another library, to swap kernels.
            with self._within(None):
                return self.namespace(type(value))
        if isinstance(value, torch.library.CustomOpDef):
            return self.value((value._init_fn, value._abstract_fn), depth)
        if isinstance(value, types.SimpleNamespace | Namespace):
            return self._items(vars(value), depth)
        if isinstance(value, enum.Enum | Placement | slice | bytes | int | float | str):
            return repr(value)
        if is_platform(type(value).__module__):
            return name + self._platform_detail(value)
        self.namespace(type(value))
        fields = getattr(value, "__dict__", None)
        if not isinstance(fields, dict):
            slots = getattr(type(value), "__slots__", ())
            fields = {slot: getattr(value, slot, None) for slot in slots}
        if self._library is not None and not self._is_near(type(value).__module__):
            return name
        return name + self.value(fields, depth - 1)

    def _items(self, mapping: Mapping[Any, Any], depth: int) -> str:
        return ",".join(
            f"{self.value(key, depth)}:{self.value(item, depth)}"
            for key, item in list(mapping.items())
            if not (type(key) is str and key in PROVENANCE)
        )

    @staticmethod
    def _platform_detail(value: Any) -> str:
        if isinstance(value, torch.device):
            return value.type
        if isinstance(value, DeviceMesh):
            return f"{value.mesh_dim_names}{tuple(value.shape)}"
        if isinstance(value, torch.distributed.ProcessGroup):
            return str(value.size())
        if isinstance(value, types.BuiltinFunctionType | types.MethodDescriptorType):
            return value.__name__
        if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            return str(value)
        if package_of(type(value).__module__) == "numpy" and getattr(value, "size", 99) <= 64:
            return repr(value)
        return str(getattr(value, "shape", ""))

    def _function(self, function: types.FunctionType) -> str:
        if function not in self._functions:
            self._functions[function] = f"{function.__qualname__}#{len(self._functions)}"
            module = function.__globals__.get("__name__", "")
            if not is_platform(module):
                self._pending.append((function, self._library))
            elif hasattr(function, "__wrapped__"):
                self._functions[function] += self.value(function.__wrapped__)
        return self._functions[function]

    def _describe_function(self, function: types.FunctionType, reached_from: str | None) -> None:
        names: set[str] = set()
        texts = [_code_text(function.__code__, names)]
        scope = function.__globals__
        module = scope.get("__name__", "")
        with self._within(reached_from):
            near = self._is_near(module)
        self._library = module if is_library(module) else None
        if near:
            self._names |= names
            for name in sorted(scope.keys() & names):
                if not name.startswith("__"):
                    texts.append(f"{name}={self.value(scope[name])}")
        texts.append(self.value(function.__defaults__) + self.value(function.__kwdefaults__))
        for cell in function.__closure__ or ():
            try:
                content = cell.cell_contents
            except ValueError:
                continue
            if isinstance(content, types.FunctionType):
                # A decorator's wrapper leads to the function that it wraps, wherever that is.
                with self._within(None if near else reached_from):
                    texts.append(self.value(content))
            elif near:
                texts.append(self.value(content))
        self.code[f"code of {function.__qualname__}"].append(";".join(texts))

    def _look_up_names(self) -> bool:
        found = False
        for owner, done in list(self._namespaces.items()):
            members = vars(owner)
            for name in sorted((members.keys() & self._names) - done):
                done.add(name)
                # A module's constructor has run already, and its result is described.
                built = isinstance(owner, type) and issubclass(owner, nn.Module)
                if name in ("__name__", "__file__", "__doc__", "__module__", "__dict__") or (
                    name == "__init__" and built
                ):
                    continue
                found = True
                home = owner.__module__ if isinstance(owner, type) else owner.__name__
                self._library = home if is_library(home) else None
                text = self.value(members[name])
                self.code[f"code of {owner.__name__}.{name}"].append(text)
        self._library = None
        return found

    def _look_up_operators(self) -> bool:
        """torch.ops.library.name reaches a custom operator by its name alone."""
        operators = torch._library.custom_ops.OPDEFS
        named = [
            name
            for name in operators
            if self._names.issuperset(name.split("::")) and name not in self.code
        ]
        for name in sorted(named):
            self.code[name].append(self.value(operators.get(name)))
        return bool(named)
