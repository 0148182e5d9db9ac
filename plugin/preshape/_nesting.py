"""Takes a stage's outputs apart into tensors and data, and puts them together on the next stage.

Nothing here imports a module or runs code that a peer names: a class is only looked up among those
that this process has, and only if it is a named tuple, a dictionary or a dataclass.
"""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake

from ._native import Error
from ._tensors import DTYPES, nameable

_MAX_DEPTH = 32
_SCALARS = frozenset({int, float, bool, str, torch.SymInt, torch.SymFloat, torch.SymBool})
_KEYS = frozenset({int, bool, str, type(None)})
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}


class Structure(NamedTuple):
    """How a stage's outputs are nested, and the numbers and strings among them."""

    nesting: str = ""
    values: Sequence[Any] = ()


PLAIN_TUPLE = Structure()


class Flat(NamedTuple):
    tensors: Sequence[torch.Tensor]
    structure: Structure = PLAIN_TUPLE


def arguments_of(result: Any) -> tuple[Any, ...]:
    """A plain tuple or list is the next stage's arguments, and anything else its one argument."""
    return tuple(result) if type(result) in (tuple, list) else (result,)


def flatten(result: Any, tracing: bool = False) -> Flat:
    """Raises Error, naming the output, if something in it cannot cross a boundary."""
    arguments = arguments_of(result)
    for item in arguments:
        if not _is_ordinary(item):
            break
    else:
        return Flat(arguments)
    walker = _Walker(tracing)
    nodes = [walker.node(item, f"output {i}", 0) for i, item in enumerate(arguments)]
    if all(node == "tensor" for node in nodes):
        return Flat(walker.tensors)
    return Flat(
        walker.tensors, Structure("#" * bool(walker.values) + json.dumps(nodes), walker.values)
    )


def unflatten(flat: Flat) -> tuple[Any, ...]:
    nesting, values = flat.structure
    if not nesting:
        return tuple(flat.tensors)
    remaining = iter(flat.tensors), iter(values)
    return tuple(_build(node, *remaining) for node in _nodes(nesting))


def _is_ordinary(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.dtype in DTYPES
        and value.layout is torch.strided
        and not value.is_meta
        and not value.is_nested
    )


class _Walker:
    def __init__(self, tracing: bool) -> None:
        self.tensors: list[torch.Tensor] = []
        self.values: list[Any] = []
        self._tracing = tracing

    def node(self, value: Any, name: str, depth: int) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is not None and isinstance(value, numpy.number | numpy.bool_):
            value = value.item()
        kind = type(value)
        if value is None:
            return None
        if isinstance(value, torch.Tensor):
            return self._tensor(value, name)
        if kind in _SCALARS:
            self.values.append(value)
            return "value"
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if depth == _MAX_DEPTH:
            raise Error(f"preshape: {name[:80]} is nested more than {_MAX_DEPTH} deep")
        if kind in _SEQUENCES.values() and value and all(type(x) in _SCALARS for x in value):
            self.values.append(list(value))
            return ["values", kind.__name__]
        if isinstance(value, dict) and all(type(key) in _KEYS for key in value):
            form, items = "dict", dict(value)
        elif isinstance(value, tuple) or kind is list:
            form, items = "sequence", dict(enumerate(value))
        elif dataclasses.is_dataclass(kind):
            form = "dataclass"
            items = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        else:
            raise Error(
                f"preshape: {name} is a {kind.__name__}, which cannot cross a boundary; return "
                "tensors, None, numbers and strings, in tuples, lists, dictionaries or dataclasses"
            )
        children = [self.node(item, f"{name}[{key!r}]", depth + 1) for key, item in items.items()]
        keys = [] if form == "sequence" else list(items)
        return [form, kind.__module__, kind.__qualname__, keys, children]

    def _tensor(self, tensor: torch.Tensor, name: str) -> Any:
        if not self._tracing and (tensor.is_meta or is_fake(tensor)):
            raise Error(f"preshape: {name} is a fake or meta tensor, which has no data to send")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Error(f"preshape: {name} is not a dense tensor")
        if tensor.dtype in DTYPES:
            self.tensors.append(nameable(tensor))
            return "tensor"
        self.tensors.append(tensor.contiguous().view(torch.uint8))
        return ["bytes", str(tensor.dtype).removeprefix("torch.")]


@lru_cache(maxsize=256)
def _nodes(nesting: str) -> list[Any]:
    return json.loads(nesting.removeprefix("#"))


@lru_cache(maxsize=256)
def _find_class(form: str, module: str, name: str) -> Any:
    pending: list[type] = [{"dict": dict, "sequence": tuple, "dataclass": object}[form]]
    is_list = (form, module, name) == ("sequence", "builtins", "list")
    found: type | None = list if is_list else None
    while pending and found is None:
        kind = pending.pop()
        pending += type.__subclasses__(kind)
        if kind.__qualname__ == name and kind.__module__ == module:
            found = kind if form != "dataclass" or dataclasses.is_dataclass(kind) else None
    if found is None:
        raise Error(
            f"preshape: the stage before returned a {module}.{name}, which this rank has not "
            "imported or defined"
        )
    return found


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"preshape: this PyTorch has no dtype {name}")
    return dtype


def _build(node: Any, tensors: Iterator[torch.Tensor], values: Iterator[Any]) -> Any:
    if node is None:
        return None
    if isinstance(node, str):
        return next(tensors if node == "tensor" else values)
    form, *details = node
    if form == "dtype":
        return _dtype(details[0])
    if form == "bytes":
        return next(tensors).view(_dtype(details[0]))
    if form == "values":
        return _SEQUENCES[details[0]](next(values))
    module, name, keys, children = details
    kind = _find_class(form, module, name)
    items = [_build(child, tensors, values) for child in children]
    if form == "sequence":
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    fields = dict(zip(keys, items, strict=True))
    if form == "dict" and dataclasses.is_dataclass(kind):  # A ModelOutput.
        return kind(**fields)  # type: ignore[operator]
    if form == "dict":
        made = kind()
        for key, item in fields.items():
            made[key] = item
        return made
    made = object.__new__(kind)
    for key, item in fields.items():
        object.__setattr__(made, key, item)
    return made
