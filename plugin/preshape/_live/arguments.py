"""What a trainer hands to a stage for one microbatch."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .._tensors import DTYPES, TensorType, type_of

_MAX_ITEMS = 256
_MAX_DEPTH = 8
_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype})


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """None for a leaf, which a sequence of plain values is too."""
    if isinstance(value, dict | UserDict):
        return value if len(value) <= _MAX_ITEMS else None
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        leaf = len(value) > _MAX_ITEMS or all(type(item) in _PLAIN for item in value)
        return None if leaf else dict(enumerate(value))
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(parts.values())
    made = copy.copy(value)
    for key, part in parts.items():
        if isinstance(made, dict | UserDict):
            made[key] = part
        else:
            object.__setattr__(made, key, part)
    return made


def _visit(value: Any, name: str, leaf: Callable[[str, Any], Any], depth: int = 0) -> Any:
    simple = type(value) in _PLAIN or isinstance(value, torch.Tensor) or depth == _MAX_DEPTH
    parts = None if simple else _parts(value)
    if parts is None:
        return leaf(name, value)
    new = {key: _visit(part, f"{name}.{key}", leaf, depth + 1) for key, part in parts.items()}
    return value if all(new[key] is parts[key] for key in new) else _rebuilt(value, new)


def _text(value: Any) -> str:
    """Any other object goes by its class alone. If it moves a boundary, a correction shows that."""
    if type(value) in _PLAIN or isinstance(value, enum.Enum | torch.Size):
        return repr(value)
    if type(value) in (tuple, list) and len(value) <= _MAX_ITEMS:
        return repr([_text(item) for item in value if type(item) in _PLAIN])
    return type(value).__qualname__


class ArgumentTypes(NamedTuple):
    """All that the step machine learns of some Arguments. It holds none of their values."""

    tensors: dict[str, TensorType]
    integers: dict[str, TensorType]
    context: str


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: dict[str, TensorType] = {}
        # As a size, an integer that changes between steps can become a symbol.
        self.integers: dict[str, TensorType] = {}
        # The other arguments.
        self.context = ""
        for index, value in enumerate(args):
            _visit(value, f"arg{index}", self._note)
        for name in sorted(kwargs):
            _visit(kwargs[name], name, self._note)

    def _note(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype in DTYPES and not value.is_nested:
            self.tensors[name] = type_of(value)
        elif type(value) is int and 0 <= value < 2**31:
            self.integers[name] = TensorType((value,), torch.int64)
        else:
            self.context += f"{name}={_text(value)};"
        return value

    @property
    def types(self) -> ArgumentTypes:
        return ArgumentTypes(self.tensors, self.integers, self.context)

    def map(self, leaf: Callable[[str, Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with each leaf replaced by `leaf(name, value)`."""
        args = tuple(_visit(value, f"arg{i}", leaf) for i, value in enumerate(self.args))
        return args, {name: _visit(value, name, leaf) for name, value in self.kwargs.items()}
