"""Times a pipeline's steps for PRESHAPE_REPORT, and hands their records to the RecordQueue."""

from __future__ import annotations

import atexit
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from .._native import call
from .machine import Machine, StepMode

# The events at the start and the end of each step that the device has yet to finish, by ticket.
_timers: dict[int, tuple[torch.Event, torch.Event]] = {}
os.register_at_fork(after_in_child=_timers.clear)


class Recorder:
    """Only the first step of a report waits for the device. Events time the later ones."""

    def __init__(self, folder: str) -> None:
        self.folder, self.steps, self.own_seconds = folder, 0, 0.0
        self.counts: Counter[str] = Counter()
        self._spans: list[dict[str, Any]] = []
        self._stream: torch.Stream | None = None
        self._captured = False

    def start_step(self, device: torch.device, training: bool, captured: bool) -> None:
        self.steps += 1
        self.own_seconds, self._spans, self.counts = 0.0, [], Counter()
        self._training, self._captured = training, captured
        timed = self.folder and device.type not in ("cpu", "meta") and not captured
        self._stream = torch.accelerator.current_stream(device) if timed else None
        self._start, self._graphs, self._event = self._now(), compiled_graphs(), self._mark()

    def end_step(self, machine: Machine | None, mode: StepMode = "stock") -> None:
        """The machine adds what it knows, its mode included."""
        record = {
            "rank": dist.get_rank(),
            "step": self.steps,
            "training": self._training,
            "mode": mode,
            "cache": "none",
            "start": self._start,
            "seconds": self._now() - self._start,
            "own_seconds": self.own_seconds,
            "traces": 0,
            "compiles": max(compiled_graphs() - self._graphs, 0),
            "spans": self._spans,
            "warmup_messages": self.counts["warmup_messages"],
            "probe_forwards": self.counts["probe_forwards"],
        }
        handle, end = machine.handle if machine else 0, self._mark()
        ticket = call("record_add", handle, self.folder, json.dumps(record), end is not None)
        if end is not None:
            _timers[ticket] = self._event, end
        self._stream = None
        # While a CUDA graph is captured, the host may ask the device nothing.
        if not self._captured:
            _read_timers()

    @contextmanager
    def span(self, phase: str) -> Iterator[None]:
        start = self._now()
        yield
        self._spans.append({"phase": phase, "start": start, "seconds": self._now() - start})

    def _now(self) -> float:
        if self._stream is not None and self.steps == 1:
            self._stream.synchronize()
        return time.time()

    def _mark(self) -> torch.Event | None:
        if self._stream is None or self.steps == 1:
            return None
        event = torch.Event(self._stream.device, enable_timing=True)
        event.record(self._stream)
        return event


def is_capturing(device: torch.device) -> bool:
    """Whether the device's work is being captured in a CUDA graph."""
    if device.type in ("cpu", "meta"):
        return False
    return getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)()


def compiled_graphs() -> int:
    compiler = sys.modules.get("torch._dynamo.utils")
    return compiler.counters["stats"]["unique_graphs"] if compiler else 0


def _read_timers() -> None:
    for ticket, (start, end) in list(_timers.items()):
        if not (start.query() and end.query()):
            return
        del _timers[ticket]
        call("record_set_device_seconds", ticket, start.elapsed_time(end) / 1e3)


@atexit.register
def flush() -> None:
    with suppress(RuntimeError):  # The device has failed.
        for event in (event for pair in _timers.values() for event in pair):
            event.synchronize()
        _read_timers()
