"""Times a step's phases on PyTorch's stages, and counts warm-up traffic, for PRESHAPE_REPORT."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from .._core.recorder import Recorder
from .._patches import Patches
from .host import ScheduleHost
from .topology import TorchStage
from .versions import TRANSFER_METHODS

_COMPUTE = ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk")


def time_compute(recorder: Recorder, stages: list[TorchStage], patches: Patches) -> None:
    # Waiting for the device after each microbatch would slow the steady steps.
    for stage in stages if recorder.folder and recorder.steps == 1 else ():
        for name in _COMPUTE:
            patches.set(stage, name, recorder.span("compute")(getattr(stage, name)))


def charge(
    recorder: Recorder, stage: TorchStage, names: tuple[str, ...], sign: int, patches: Patches
) -> None:
    """Adds the time in these methods to preshape's own, or with a negative `sign` subtracts it."""

    def charged(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = method(*args, **kwargs)
            recorder.own_seconds += sign * (time.perf_counter() - began)
            return result

        return run

    patches.update(stage, {name: charged(getattr(stage, name)) for name in names})


@contextmanager
def charging(recorder: Recorder, stages: list[TorchStage], patches: Patches) -> Iterator[None]:
    """Charges preshape for the methods that are patched in the block, less the stage's forward."""
    for stage in stages:
        charge(recorder, stage, ("forward_one_chunk",), -1, patches)
    yield
    for stage in stages:
        charge(recorder, stage, (*TRANSFER_METHODS, "forward_one_chunk"), 1, patches)


@contextmanager
def counting(recorder: Recorder, host: ScheduleHost) -> Iterator[None]:
    """Counts the messages on the pipeline's groups, and the probe's forwards, in the block."""
    members = set(dist.get_process_group_ranks(host.group))

    def counted(method: Callable[..., Any], field: str) -> Callable[..., Any]:
        def count(*args: Any, **kwargs: Any) -> Any:
            recorder.counts[field] += (
                field == "probe_forwards" or set(dist.get_process_group_ranks(args[0])) <= members
            )
            return method(*args, **kwargs)

        return count

    with Patches() as patches:
        for name in ("send", "recv", "allreduce") if recorder.folder else ():
            method = getattr(dist.ProcessGroup, name)
            patches.set(dist.ProcessGroup, name, counted(method, "warmup_messages"))
        name = host.version.probe_methods[0]
        for stage in (each for each in host.torch_stages if hasattr(each, name)):
            patches.set(stage, name, counted(getattr(stage, name), "probe_forwards"))
        yield
