"""The classes of a stage's modules, made from the code that C++ writes for them."""

from __future__ import annotations

import _operator
import hashlib
import linecache
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn

from . import unfilled


class Part(nn.Module):
    """A module of the traced model, with those of its weights and children that its stage uses."""

    # What part_class made its class from.
    _recipe: tuple[Any, ...]

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        empty = [
            (owner, name)
            for owner, name in _own_parameters(self)
            if owner._parameters[name].is_meta
        ]
        with unfilled.buffers_carried_over(self):
            super()._apply(fn, recurse)
        for owner, name in empty:
            unfilled.mark_parameter(owner._parameters[name])
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, self._recipe, self.__getstate__()


class Numbered(Part):
    """A list of modules, of which the stage has some. They keep their places in the whole list."""

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> nn.Module:
        return self._modules[self._key(index)]

    def __setitem__(self, index: int, module: nn.Module) -> None:
        self.register_module(self._key(index), module)

    def _key(self, index: int) -> str:
        if str(index) not in self._modules:
            raise IndexError(f"this stage has items {', '.join(self._modules)}, and not {index}")
        return str(index)


def _own_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The module's parameters, and those of the layers below it that no other Part looks after."""
    yield from ((module, name) for name, value in module._parameters.items() if value is not None)
    for child in module.children():
        if not isinstance(child, Part):
            yield from _own_parameters(child)


def _spread(result: Any) -> list[Any]:
    if not isinstance(result, (tuple, list)):
        return [result]
    return [item for part in result for item in _spread(part)]


def _names() -> dict[str, Any]:
    """What shape_infer/modules/python.h lets the code use."""
    packages = {"torch": torch, "math": math, "_operator": _operator}
    return packages | {"spread": _spread, "min": torch.sym_min, "max": torch.sym_max}


def evaluate(expression: str) -> Any:
    return eval(expression, _names())


@cache
def part_class(base: type[Part], name: str, source: str) -> type[Part]:
    """Identical modules share a class and its code, and with that one compilation."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    file = f"<exported {name} {digest}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    members: dict[str, Any] = {"_recipe": (base, name, source), "_digest": digest}
    exec(compile(source, file, "exec"), _names(), members)
    return type(name, (base,), members | {"__module__": __name__})


def _blank(*recipe: Any) -> Part:
    return object.__new__(part_class(*recipe))
