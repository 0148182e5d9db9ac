"""Receive buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

# The allocator serves a smaller buffer faster, from pages that it has touched before.
_POOLED_BYTES = 1 << 17


def _holders(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


class BufferPool:
    """Reuses storage across microbatches, steps and shapes.

    A received tensor can live on as an output, a gradient or a send in flight, so storage is free
    only when the pool alone holds it. There are as many as were ever in use at once, each as large
    as the largest tensor that it has held.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._storages: list[torch.UntypedStorage] = []
        self._alone = _holders(torch.UntypedStorage(0))

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        # A device's caching allocator is such a pool already, and knows about streams.
        if size < _POOLED_BYTES or self.device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self.device)
        free = [item for item in self._storages if _holders(item) == self._alone]
        storage = next((item for item in free if item.nbytes() >= size), None)
        if storage is None:
            if free:
                self._storages = [item for item in self._storages if item is not free[0]]
            storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
            self._storages.append(storage)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)

    def release_escaped(self) -> None:
        """Between steps: lets go of storage that the trainer has kept."""
        self._storages = [item for item in self._storages if _holders(item) == self._alone]
