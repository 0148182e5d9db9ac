"""Finds the tensors whose contents have changed, and restores those that it has copied.

A write through `.data` or by a kernel leaves no mark on a tensor, so the memory itself is compared.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_COPIED_BYTES = 256 << 20
# More host memory than this may be a mapped file, which would take too long to read.
_READ_HOST_BYTES = 4 << 30
_ROW_WORDS = 4099


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _memory(tensor: torch.Tensor) -> torch.Tensor | None:
    """The bytes from the tensor's first element to its last, or None if they cannot be read."""
    if tensor.layout is not torch.strided or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return None
    with suppress(RuntimeError):
        storage, size = tensor.untyped_storage(), tensor.element_size()
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        count = size * (1 + sum((length - 1) * stride for length, stride in steps))
        start = size * tensor.storage_offset()
        if tensor.numel() and tensor.data_ptr() and start + count <= storage.nbytes():
            empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
            return empty.set_(storage, start, (count,))
    return None


def _checksum(memory: torch.Tensor) -> torch.Tensor:
    """Sums by row and by column, which also show values that have only changed places."""
    start = min(-memory.storage_offset() % 8, len(memory))
    end = start + (len(memory) - start) // (8 * _ROW_WORDS) * (8 * _ROW_WORDS)
    parts = [memory[:start], memory[end:]]
    if end > start:
        rows = memory[start:end].view(torch.int64).view(-1, _ROW_WORDS)
        parts += [rows.sum(0).view(torch.uint8), rows.sum(1).view(torch.uint8)]
    return torch.cat(parts)


@dataclass
class _Saved:
    tensor: torch.Tensor
    version: int | None
    memory: torch.Tensor | None
    # What `tensor.data` was, and a copy or a checksum of its memory.
    data: torch.Tensor | None = None
    copy: torch.Tensor | None = None
    checksum: torch.Tensor | None = None

    def has_moved(self) -> bool:
        return self.data is not None and _place(self.tensor) != _place(self.data)

    def is_freed(self) -> bool:
        return self.data is not None and _memory(self.data) is None

    def was_written(self) -> bool:
        if self.memory is None:
            return self.version is not None and self.tensor._version != self.version
        if self.copy is not None:
            return not torch.equal(self.memory, self.copy)
        return self.checksum is None or not torch.equal(_checksum(self.memory), self.checksum)


class TensorValues:
    def __init__(
        self,
        first: Iterable[torch.Tensor],
        own: Iterable[torch.Tensor],
        others: Iterable[torch.Tensor],
    ) -> None:
        """Copies `first`, and then `own` from the smallest up, while they fit under the cap. The
        rest, and `others`, only get a checksum."""
        self._saved: dict[int, _Saved] = {}
        room = _COPIED_BYTES
        for tensors, copied in ((first, True), (own, True), (others, False)):
            new = {id(t): self._save(_local(t)) for t in tensors if id(t) not in self._saved}
            self._saved |= new
            readable = [(each, each.memory) for each in new.values() if each.memory is not None]
            for each, memory in sorted(readable if copied else (), key=lambda pair: len(pair[1])):
                if len(memory) <= room:
                    each.copy, room = memory.clone(), room - len(memory)
        rest = [
            (s, s.memory) for s in self._saved.values() if s.memory is not None and s.copy is None
        ]
        if sum(len(memory) for _, memory in rest if memory.is_cpu) <= _READ_HOST_BYTES:
            for each, memory in rest:
                each.checksum = _checksum(memory)

    @staticmethod
    def _save(tensor: torch.Tensor) -> _Saved:
        memory = _memory(tensor)
        if memory is not None:
            return _Saved(tensor, None, memory, tensor.data)
        untracked = nn.parameter.is_lazy(tensor) or tensor.is_inference()
        return _Saved(tensor, None if untracked else tensor._version, None)

    def changed(self) -> set[int] | None:
        """The ids of the tensors that have changed, or None if one of those cannot be restored."""
        found = set()
        for number, each in self._saved.items():
            if each.is_freed():
                return None
            if each.has_moved() or each.was_written():
                if each.copy is None:
                    return None
                found.add(number)
        return found

    def restore(self, tensors: Iterable[torch.Tensor]) -> None:
        for each in (self._saved[id(tensor)] for tensor in tensors):
            if each.copy is None or each.memory is None or each.is_freed():
                continue
            if each.has_moved():
                each.tensor.data = each.data
            if each.was_written():
                each.memory.copy_(each.copy)
