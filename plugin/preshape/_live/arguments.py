"""What a trainer hands to a stage for one microbatch, as a `Call` of pp/protocol."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._tensors import describe
from .describe import Describer


def _visit(value: Any, name: str, leaf: Callable[[str, Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_visit(item, f"{name}.{i}", leaf) for i, item in enumerate(value))
    if isinstance(value, tuple) and hasattr(type(value), "_make"):
        fields = _visit(value._asdict(), name, leaf)  # type: ignore[attr-defined]
        return type(value)(**fields)
    if type(value) is dict:
        return {key: _visit(item, f"{name}.{key}", leaf) for key, item in value.items()}
    return leaf(name, value)


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**62


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        tensors: list[dict[str, Any]] = []
        integers: list[dict[str, Any]] = []
        others: list[str] = []

        def note(name: str, value: Any) -> None:
            if isinstance(value, torch.Tensor):
                tensors.append({"name": name, **describe(value)})
            elif _is_size(value):
                # As a size, an integer that changes between steps can become a symbol.
                integers.append({"name": name, "shape": [value], "dtype": "int64"})
            else:
                others.append(f"{name}={Describer(follow_code=False).value(value)}")

        self.map(note)
        self.call: dict[str, Any] = {"tensors": tensors + integers, "context": ";".join(others)}

    def map(self, leaf: Callable[[str, Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with each leaf replaced by `leaf(name, value)`."""
        args = tuple(_visit(value, f"arg{i}", leaf) for i, value in enumerate(self.args))
        mapped = {name: _visit(self.kwargs[name], name, leaf) for name in sorted(self.kwargs)}
        return args, {name: mapped[name] for name in self.kwargs}

    def matches(self, tensors: list[dict[str, Any]], context: str) -> bool:
        def brief(specs: list[dict[str, Any]]) -> list[Any]:
            return [(s["name"], s["shape"], s["dtype"]) for s in specs]

        return self.call["context"] == context and brief(self.call["tensors"]) == brief(tensors)
