"""Times a schedule's steps and counts its warm-up traffic, for PRESHAPE_REPORT."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .._native import call
from .._patches import Patches
from .adapters import group_of

_COMPUTE = ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk")


class Recorder:
    """With no folder it only keeps `record`, and never waits for a device."""

    def __init__(self, folder: str, stages: list[Any]) -> None:
        self.record: dict[str, Any] = {"step": 0}
        self._folder, self._stages = folder, stages
        self._device = torch.device(stages[0].device)

    def begin_step(self, training: bool, patches: Patches) -> None:
        # Waiting for the device after each microbatch would slow the steady steps.
        if self._folder and self.record["step"] == 0:
            for stage in self._stages:
                for name in _COMPUTE:
                    patches.set(stage, name, self.span("compute")(getattr(stage, name)))
        self.record = {
            "version": 1,
            "rank": dist.get_rank(),
            "step": self.record["step"] + 1,
            "training": training,
            "mode": "stock",
            "cache": "none",
            "start": self._now(),
            "own_seconds": 0.0,
            "traces": 0,
            "warmup_messages": 0,
            "probe_forwards": 0,
            "spans": [],
            "shadow": None,
        }

    def end_step(self) -> None:
        if self._folder:
            self.record["seconds"] = self._now() - self.record["start"]
            call("report", self._folder, json.dumps(self.record))

    @contextmanager
    def span(self, phase: str) -> Iterator[None]:
        start = self._now()
        yield
        self.record["spans"].append(
            {"phase": phase, "start": start, "seconds": self._now() - start}
        )

    def seconds_in(self, *phases: str) -> float:
        return sum(span["seconds"] for span in self.record["spans"] if span["phase"] in phases)

    @contextmanager
    def counting(self, forwards: bool) -> Iterator[None]:
        """Counts the messages on the pipeline's groups, and the stages' forwards, in the block."""
        if not self._folder:
            yield
            return
        members = set(dist.get_process_group_ranks(group_of(self._stages[0])))

        def counted(method: Any) -> Any:
            def count(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
                if set(dist.get_process_group_ranks(group)) <= members:
                    self.record["warmup_messages"] += 1
                return method(group, *args, **kwargs)

            return count

        def count_forward(*_: Any) -> None:
            self.record["probe_forwards"] += 1

        with Patches() as patches:
            for name in ("send", "recv", "allreduce"):
                patches.set(dist.ProcessGroup, name, counted(getattr(dist.ProcessGroup, name)))
            for stage in self._stages if forwards else ():
                for name in ("_shape_inference", "_forward_metadata_inference"):
                    if hasattr(stage, name):
                        patches.set(stage, name, _after(getattr(stage, name), count_forward))
            yield

    def _now(self) -> float:
        if self._folder and self._device.type != "cpu":
            torch.accelerator.current_stream(self._device).synchronize()
        return time.time()


def _after(method: Callable[..., Any], action: Callable[[], None]) -> Callable[..., Any]:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action()
        return result

    return wrapped
