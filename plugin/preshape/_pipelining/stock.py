"""Steps whose tensors PyTorch moves itself, after its own warm-up round."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist

from .._core.codec import Payload
from .._core.executor import Executor
from .._core.machine import Machine
from .._native import Error, call
from .._nesting import flatten
from .._patches import Patches
from .._tensors import TensorType, type_of
from .host import ScheduleHost
from .topology import TorchStage
from .versions import Version


@contextmanager
def timing_probe(host: ScheduleHost, machine: Machine) -> Iterator[None]:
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
        for stage, name in itertools.product(host.torch_stages, host.version.probe_methods):
            if hasattr(stage, name):
                patches.set(stage, name, timed(getattr(stage, name), 1))
        for name in ("recv_object_list", "send_object_list"):
            patches.set(dist, name, timed(getattr(dist, name), -1))
        yield
    machine.call("probed", time.perf_counter() - began, own)


def after_each_forward(
    stage: TorchStage, action: Callable[[int, Any], None], patches: Patches
) -> None:
    forward = stage.forward_one_chunk

    def forward_one_chunk(fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        result = forward(fwd_chunk_id, *args, **kwargs)
        action(fwd_chunk_id, result)
        return result

    patches.set(stage, "forward_one_chunk", forward_one_chunk)


def refuse_new_shapes(stage: TorchStage, version: Version, patches: Patches) -> None:
    """PyTorch would hang, abort or read stale memory, which is not worth measuring."""

    def brief(signature: list[TensorType]) -> list[tuple[Any, ...]]:
        return [(list(each.shape), each.dtype) for each in signature]

    def check(_microbatch: int, result: Any) -> None:
        expected = version.probed_outputs(stage)
        found = [type_of(tensor) for tensor in flatten(result).tensors]
        if expected is not None and brief(expected) != brief(found):
            raise Error(
                f"preshape: stock PyTorch cannot run this step: it expects {brief(expected)} from "
                f"stage {stage.stage_index}, which returned {brief(found)}"
            )

    if not stage.is_last:
        after_each_forward(stage, check, patches)


class ShadowObserver:
    """In shadow mode, tells the machine what the stages return. It never stops the step."""

    def __init__(self, host: ScheduleHost, executor: Executor, patches: Patches) -> None:
        self._machine, self._perform = executor.machine, executor.perform
        self.gave_up = False
        for stage in host.torch_stages:
            after_each_forward(stage, partial(self._note, stage), patches)

    def _note(self, stage: TorchStage, microbatch: int, result: Any) -> None:
        if self.gave_up:
            return
        hop = stage.stage_index, False, microbatch
        try:
            if not stage.is_first:
                self._machine.arrival(hop, self._perform)
            if not stage.is_last:
                flat = flatten(result)
                signature = [type_of(tensor, stage.has_backward) for tensor in flat.tensors]
                self._machine.send(hop, Payload(signature, flat.structure))
        except Exception as error:
            self.gave_up = True
            give_up(error, self._machine)


def give_up(error: Exception, machine: Machine | None) -> None:
    """Ends shadow mode on all ranks, and leaves the job alone."""
    call("warn", f"shadow: {str(error).removeprefix('preshape: ')}; nothing more is compared")
    if machine is not None:
        machine.links.abort(error)
