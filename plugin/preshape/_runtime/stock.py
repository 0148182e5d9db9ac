"""Steps whose tensors PyTorch carries itself, after its own warm-up round."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist

from .._native import Error, call
from .._nesting import flatten
from .._patches import Patches
from .._tensors import TensorType, type_of
from .adapters import Adapter
from .machine import FORWARD, Machine, Perform
from .topology import initialized_flags

_PROBES = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")


def will_probe(schedule: Any, adapter: Adapter) -> bool:
    forward, backward = (getattr(schedule, name) for name in initialized_flags(schedule))
    return not forward or (adapter.probes_again() and backward != schedule._has_backward)


@contextmanager
def timing_probe(stages: list[Any], machine: Machine) -> Iterator[None]:
    """Tells the machine how long the round takes, and how much of that is this rank's own work."""
    began, own, depth = time.perf_counter(), 0.0, 0

    def timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal own, depth
            start, depth = time.perf_counter(), depth + 1
            result = function(*args, **kwargs)
            depth -= 1
            if sign > 0 or depth:
                own += sign * (time.perf_counter() - start)
            return result

        return run

    with Patches() as patches:
        for stage, name in itertools.product(stages, _PROBES):
            if hasattr(stage, name):
                patches.set(stage, name, timed(getattr(stage, name), 1))
        for name in ("recv_object_list", "send_object_list"):
            patches.set(dist, name, timed(getattr(dist, name), -1))
        yield
    machine.ask("probed", {"seconds": time.perf_counter() - began, "own": own})


def after_each_forward(stage: Any, action: Callable[[int, Any], None], patches: Patches) -> None:
    forward = stage.forward_one_chunk

    def forward_one_chunk(fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        result = forward(fwd_chunk_id, *args, **kwargs)
        action(fwd_chunk_id, result)
        return result

    patches.set(stage, "forward_one_chunk", forward_one_chunk)


def refuse_new_shapes(stage: Any, adapter: Adapter, patches: Patches) -> None:
    """PyTorch would hang, abort or read stale memory, which is not worth measuring."""

    def brief(kinds: list[TensorType]) -> list[tuple[Any, ...]]:
        return [(list(kind.shape), kind.dtype) for kind in kinds]

    def check(_microbatch: int, result: Any) -> None:
        expected = adapter.probed_outputs(stage)
        found = [type_of(tensor) for tensor in flatten(result).tensors]
        if expected is not None and brief(expected) != brief(found):
            raise Error(
                f"preshape: stock PyTorch cannot run this step: it expects {brief(expected)} from "
                f"stage {stage.stage_index}, which returned {brief(found)}"
            )

    if not stage.is_last:
        after_each_forward(stage, check, patches)


class Onlooker:
    """In shadow mode, tells the machine what the stages return. It never stops the step."""

    def __init__(self, machine: Machine, perform: Perform) -> None:
        self._machine, self._perform = machine, perform
        self.gave_up = False

    def install(self, stage: Any, patches: Patches) -> None:
        after_each_forward(stage, partial(self._note, stage), patches)

    def _note(self, stage: Any, microbatch: int, result: Any) -> None:
        if self.gave_up:
            return
        hop = stage.stage_index, FORWARD, microbatch
        try:
            if not stage.is_first:
                self._machine.arrival(hop, self._perform)
            if not stage.is_last:
                flat = flatten(result)
                self._machine.send(
                    hop, [type_of(t, stage.has_backward) for t in flat.tensors], flat
                )
        except Exception as error:
            self.gave_up = True
            give_up(error, self._machine)


def give_up(error: Exception, machine: Machine | None) -> None:
    """Ends shadow mode on all ranks, and leaves the job alone."""
    call("warn", f"shadow: {str(error).removeprefix('preshape: ')}; nothing more is compared")
    if machine is not None:
        machine.links.abort(error)
