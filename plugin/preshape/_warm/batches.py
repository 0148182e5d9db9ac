"""The trainer's first batch at other lengths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._live.arguments import Arguments
from .._native import Error


@dataclass(frozen=True)
class Length:
    """Where the length stands in a microbatch's first input."""

    shape: tuple[int, ...]
    dimension: int

    @staticmethod
    def of(given: Arguments, varying: Sequence[int]) -> Length:
        shapes = [tuple(kind.shape) for kind in given.tensors.values()]
        dimension = varying[-1] if varying else int(bool(shapes) and len(shapes[0]) > 1)
        if not shapes or dimension >= len(shapes[0]):
            raise Error(f"preshape: --lengths needs a first input with a dimension {dimension}")
        return Length(shapes[0], dimension)

    def changed(self, value: Any, length: int) -> Any:
        """Returns `value` with each size that equals the first input's length changed to `length`,
        by cutting or repeating the contents."""
        return Arguments((value,), {}).map(lambda _, leaf: self._leaf(leaf, length))[0][0]

    def _leaf(self, leaf: Any, length: int) -> Any:
        old = self.shape[self.dimension]
        if not isinstance(leaf, torch.Tensor):
            return length if type(leaf) is int and leaf == old else leaf
        changed = leaf.detach()
        for dimension in self._dimensions(leaf):
            size = leaf.shape[dimension]
            index = torch.arange(size + length - old, device=leaf.device) % size
            changed = changed.index_select(dimension, index)
        return changed.requires_grad_(leaf.requires_grad)

    def _dimensions(self, tensor: torch.Tensor) -> list[int]:
        old, leading = self.shape[self.dimension], self.shape[: self.dimension + 1]
        sizes = list(enumerate(tensor.shape))[int(self.dimension > 0 and tensor.dim() > 1) :]
        # A width may equal the length by chance, but a mask has the length twice.
        if tensor.shape[: len(leading)] == leading and tensor.dtype != torch.bool:
            return [self.dimension]
        # A target may be shifted by one.
        shifted = [d for d, size in sizes if abs(size - old) == 1 and d == self.dimension]
        return [d for d, size in sizes if size == old] or shifted
