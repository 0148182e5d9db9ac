"""Times steps on their device, and writes their records for PRESHAPE_REPORT."""

from __future__ import annotations

import atexit
import json
import os
import time
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from .._native import call


class _Held(NamedTuple):
    folder: str
    record: dict[str, Any]
    # Those at the step's start and end; none if the host's time stands.
    events: list[torch.Event]


# One queue for all schedules, so that a rank's records are written in order.
_held: deque[_Held] = deque()
os.register_at_fork(after_in_child=_held.clear)


class Clock:
    """Only the first step of a report waits for the device. Events time the later ones."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # Whether the step is being recorded in a CUDA graph, where the host may ask nothing.
        self.captured = False
        self._stream: Any = None
        self._waits = False
        self._events: list[torch.Event] = []

    def start_step(self, device: Any, first: bool) -> None:
        device = torch.device(device)
        if device.type in ("cpu", "meta"):
            return
        module = torch.get_device_module(device)
        self.captured = getattr(module, "is_current_stream_capturing", bool)()
        if self._folder and not self.captured:
            self._stream, self._waits = torch.accelerator.current_stream(device), first
            self._mark()

    def now(self) -> float:
        if self._waits:
            self._stream.synchronize()
        return time.time()

    def end_step(self, record: dict[str, Any]) -> None:
        if self._folder:
            self._mark()
            _held.append(_Held(self._folder, record, self._events))
            if not self.captured:
                _write_finished()

    def stop(self) -> None:
        self._stream, self._waits, self._events = None, False, []

    def _mark(self) -> None:
        if self._stream is not None and not self._waits:
            self._events.append(torch.Event(self._stream.device, enable_timing=True))
            self._events[-1].record(self._stream)


def _write_finished() -> None:
    while _held and all(event.query() for event in _held[0].events):
        folder, record, events = _held.popleft()
        if events:
            record["seconds"] = max(record["seconds"], events[0].elapsed_time(events[1]) / 1e3)
        call("report", folder, json.dumps(record))


@atexit.register
def flush() -> None:
    with suppress(RuntimeError):  # The device has failed.
        for held in _held:
            for event in held.events:
                event.synchronize()
        _write_finished()
