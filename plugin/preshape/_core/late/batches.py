"""Reads batches ahead of the trainer, and hands them to it afterwards."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from ..._native import call


def is_iterator(value: Any) -> bool:
    """Unlike collections.abc, this asks for no `__iter__`, which Megatron-LM's iterator lacks."""
    return hasattr(type(value), "__next__")


class Replay:
    """Stands in for the trainer's iterator, and yields the same batches in the same order."""

    def __init__(self, iterator: Iterator[Any], device: torch.device) -> None:
        self._iterator, self._device = iterator, device
        # Each batch that was read ahead, with the random states before and after that.
        self._kept: deque[tuple[Any, list[torch.Tensor], list[torch.Tensor]]] = deque()

    def ahead(self) -> Iterator[Any]:
        """Copies of the coming batches, since the trainer's forward may change them."""
        for number in itertools.count():
            if number == len(self._kept):
                before = self._random_states()
                self._kept.append((next(self._iterator), before, self._random_states()))
            try:
                batch = copy.deepcopy(self._kept[number][0])
            except Exception:
                batch = self._kept[number][0]
            yield batch

    def remaining(self) -> Any:
        """The iterator that the trainer must go on with."""
        return self if self._kept else self._iterator

    def __iter__(self) -> Replay:
        return self

    def __next__(self) -> Any:
        if not self._kept:
            return next(self._iterator)
        batch, before, after = self._kept.popleft()
        # Priming has put the generators back, so the draws that made this batch must be skipped.
        for number, now in enumerate(self._random_states()):
            if torch.equal(before[number], after[number]):
                continue
            if not torch.equal(before[number], now):
                call("warn", "priming has changed the order of a data iterator's random draws")
            elif number == 0:
                torch.set_rng_state(after[0])
            else:
                torch.get_device_module(self._device).set_rng_state(after[1], self._device)
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._iterator)

    def _random_states(self) -> list[torch.Tensor]:
        if self._device.type == "cpu":
            return [torch.get_rng_state()]
        module = torch.get_device_module(self._device)
        return [torch.get_rng_state(), module.get_rng_state(self._device)]
