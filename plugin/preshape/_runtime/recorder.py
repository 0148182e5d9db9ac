"""Times a schedule's steps and counts its warm-up traffic, for PRESHAPE_REPORT."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from .._patches import Patches
from .adapters.shape_exchange import CARRIED
from .clock import Clock
from .machine import Machine
from .topology import group_of

_COMPUTE = ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk")


class Recorder:
    def __init__(self, folder: str) -> None:
        self.own_seconds = 0.0
        self.clock = Clock(folder)
        self._folder = folder
        self._stages: list[Any] = []
        self._steps, self._training, self._start = 0, True, 0.0
        self._graphs = 0
        self._spans: list[dict[str, Any]] = []
        self._counts = {"warmup_messages": 0, "probe_forwards": 0}

    @contextmanager
    def step(self, stages: list[Any], training: bool) -> Iterator[None]:
        self._stages, self._training, self.own_seconds = stages, training, 0.0
        self._steps += 1
        self._spans, self._counts = [], dict.fromkeys(self._counts, 0)
        self.clock.start_step(stages[0].device, first=self._steps == 1)
        self._start, self._graphs = self.clock.now(), compiled_graphs()
        try:
            yield
        finally:
            self._stages = []
            self.clock.stop()

    def report(self, machine: Machine | None) -> None:
        """The machine adds what it knows. Without one, the step was stock PyTorch's."""
        record = {
            "rank": dist.get_rank(),
            "step": self._steps,
            "training": self._training,
            "mode": "stock",
            "cache": "none",
            "start": self._start,
            "seconds": self.clock.now() - self._start,
            "own_seconds": self.own_seconds,
            "traces": 0,
            "compiles": max(compiled_graphs() - self._graphs, 0),
            "spans": self._spans,
            **self._counts,
        }
        self.clock.end_step(json.loads(machine.ask("complete", record)) if machine else record)

    def time_compute(self, patches: Patches) -> None:
        # Waiting for the device after each microbatch would slow the steady steps.
        if self._folder and self._steps == 1:
            for stage in self._stages:
                for name in _COMPUTE:
                    patches.set(stage, name, self.span("compute")(getattr(stage, name)))

    def charge(self, carrier: Any, stage: Any, patches: Patches) -> None:
        """Counts the time in the carrier as preshape's own, less that in the stage's forward."""
        if not self._folder:
            return
        for name in (*CARRIED, "forward_one_chunk"):
            if name != "get_local_bwd_output":
                patches.set(carrier, name, self._charged(getattr(carrier, name), 1))
        patches.set(stage, "forward_one_chunk", self._charged(stage.forward_one_chunk, -1))

    def _charged(self, method: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def charged(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = method(*args, **kwargs)
            self.own_seconds += sign * (time.perf_counter() - began)
            return result

        return charged

    @contextmanager
    def span(self, phase: str) -> Iterator[None]:
        start = self.clock.now()
        yield
        self._spans.append({"phase": phase, "start": start, "seconds": self.clock.now() - start})

    @contextmanager
    def counting(self, forwards: bool) -> Iterator[None]:
        """Counts the messages on the pipeline's groups, and the stages' forwards, in the block."""
        if not self._folder or not self._stages:
            yield
            return
        members = set(dist.get_process_group_ranks(group_of(self._stages[0])))

        def counted(method: Any) -> Any:
            def count(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
                if set(dist.get_process_group_ranks(group)) <= members:
                    self._counts["warmup_messages"] += 1
                return method(group, *args, **kwargs)

            return count

        def count_forward(*_: Any) -> None:
            self._counts["probe_forwards"] += 1

        with Patches() as patches:
            for name in ("send", "recv", "allreduce"):
                patches.set(dist.ProcessGroup, name, counted(getattr(dist.ProcessGroup, name)))
            for stage in self._stages if forwards else ():
                for name in ("_shape_inference", "_forward_metadata_inference"):
                    if hasattr(stage, name):
                        patches.set(stage, name, _after(getattr(stage, name), count_forward))
            yield


def compiled_graphs() -> int:
    compiler = sys.modules.get("torch._dynamo.utils")
    return compiler.counters["stats"]["unique_graphs"] if compiler else 0


def _after(method: Callable[..., Any], action: Callable[[], None]) -> Callable[..., Any]:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action()
        return result

    return wrapped
