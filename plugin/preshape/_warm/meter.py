"""The time and the allocations between marks in a run."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import _profiler

from .._native import Error

_MARK = "preshape.mark"


class Meter:
    """An interval lasts from one mark to the next, or to the end of `running`.

    Allocations are those that the device's allocator reports to PyTorch's profiler, so they include
    the buffers of compiled code and the temporaries inside an operator.
    """

    def __init__(self, device: torch.device, counts_bytes: bool) -> None:
        self._device, self._counts_bytes = device, counts_bytes
        self._times: list[Any] = []
        # For each interval, the size of each allocation in order. A release is negative.
        self.allocations: list[list[int]] = []

    def mark(self) -> None:
        if self._device.type == "cpu":
            self._times.append(time.perf_counter())
        else:
            self._times.append(event := torch.Event(self._device, enable_timing=True))
            event.record()
        if self._counts_bytes:
            with torch.autograd.profiler.record_function(_MARK):
                pass

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._counts_bytes:
            _start_profiler()
        yield
        self.mark()
        if self._counts_bytes:
            self._read(torch.autograd._disable_profiler().experimental_event_tree())

    def seconds(self) -> list[float]:
        if self._device.type == "cpu":
            return [end - start for start, end in itertools.pairwise(self._times)]
        self._times[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(self._times)]

    def _read(self, roots: list[Any]) -> None:
        intervals: list[list[int]] = [[]]
        # Only what was allocated in this run counts as released.
        live: dict[int, int] = {}
        for event in sorted(_descendants(roots), key=lambda event: event.start_time_ns):
            if event.tag != _profiler._EventType.Allocation:
                intervals += [[]] if event.name == _MARK else []
            elif (block := event.extra_fields).device.type != self._device.type:
                continue
            elif block.alloc_size > 0:
                live[block.ptr] = block.alloc_size
                intervals[-1].append(block.alloc_size)
            elif block.ptr in live:
                intervals[-1].append(-live.pop(block.ptr))
        if len(intervals) != len(self._times) + 1:
            raise Error("preshape: PyTorch's profiler did not record the whole step")
        self.allocations = intervals[1:-1]


def _start_profiler() -> None:
    if torch.autograd._profiler_enabled():
        raise Error("preshape: the trainer has PyTorch's profiler on, which counts the memory")
    config = torch.autograd.profiler.profile(profile_memory=True).config()
    activities = {_profiler.ProfilerActivity.CPU}
    torch.autograd._prepare_profiler(config, activities)
    # Recording every operator as well would slow the run down.
    torch.autograd._enable_profiler(config, activities, {_profiler.RecordScope.USER_SCOPE})


def _descendants(events: list[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _descendants(event.children)


def bytes_on(device: torch.device, values: Iterable[Any]) -> int:
    """The storage of the tensors among `values`, with each storage counted once."""
    sizes, pending = {}, [value for value in values if isinstance(value, torch.Tensor)]
    while pending:
        tensor = pending.pop()
        if hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            pending += [each for each in inner if isinstance(each, torch.Tensor)]
        elif tensor.device.type == device.type and tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            sizes[storage._cdata] = storage.nbytes()
    return sum(sizes.values())
