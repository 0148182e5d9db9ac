"""Takes the place of the trainer's first step: rehearses one stage, and ends the process."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._bundle import facts_of
from .._live import parallel
from .._live.arguments import Arguments
from .._live.key import modules_of
from .._native import Error
from .._runtime import topology
from .._runtime.driver import Driver
from .._runtime.executor import StageState
from .._runtime.links import Links
from .._runtime.machine import Machine, Mode
from .._runtime.recorder import compiled_graphs
from .._runtime.warmth import warmth_of
from . import caches, setting
from .batches import Length
from .fake_group import Collectives
from .solo import SoloStep
from .task import current


class RehearsalDriver(Driver):
    def initialize(self, schedule: Any, *_: Any, **__: Any) -> None:
        """There is no warm-up round, and nobody to join."""

    def step(self, schedule: Any, run: Any, arguments: dict[str, Any]) -> NoReturn:
        setting.begin()
        try:
            findings = self._rehearse(schedule, _find_stage(schedule), arguments)
        except BaseException as error:
            traceback.print_exc()
            current().fail(setting.cause_of(error))
        current().end(**findings)

    def _rehearse(self, schedule: Any, stage: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        task, index, device = current(), stage.stage_index, torch.device(stage.device)
        caches.stage_compile_caches()
        caches.take_hashes_over()
        # No group has another rank to link to.
        alone = Links.of(dist.group.WORLD, [dist.get_rank()])
        Links.of = lambda *_: alone  # type: ignore[method-assign]
        lengths = self._lengths(schedule, stage, arguments) if task.lengths else []
        machine = Machine(alone, self._solo_setup(stage, lengths))
        if machine.join() != Mode.PLANNED:
            raise Error(f"preshape: {self._adapter.obstacle(stage)}, so it is left to PyTorch")
        if self._checkpoint is not None:
            machine.ask("restore", self._checkpoint)
        parts = schedule, {index: stage}, {index: StageState.of(stage)}, self._adapter, machine
        collectives, first = Collectives(), schedule._has_backward
        # A job that evaluates first goes on to train.
        both = task.evaluate if first else schedule._loss_fn is not None
        _reset_peak(device)
        for training in [first, not first][: 1 + both]:
            with _in_mode(schedule, stage, training):
                for length in [None, *task.lengths]:
                    name = ("training" if training else "evaluating") + (
                        f" at length {length}" if length else ""
                    )
                    task.say(phase=name)
                    given = _at_length(arguments, lengths, length) if length else arguments
                    step = SoloStep(*parts, self.recorder, self._primer, given, name, collectives)
                    step.run()
                    if training == first:
                        findings = step.ask("findings")
        if compiled_graphs():
            caches.hand_hashes_on()
        compiler = sys.modules.get("torch._dynamo.utils")
        return findings | {
            "compiles": compiled_graphs(),
            "compile_seconds": compiler.calculate_time_spent()["total_wall_time"]
            if compiler
            else 0,
            "peak_bytes": _peak(device),
            "routes": collectives.routes,
            "reduces": collectives.reduces,
            "facts": facts_of(device.type),
            "homes": caches.homes() | {"preshape": str(Path(self._settings.cache_dir).absolute())},
            "python": sys.executable,
        }

    def _lengths(self, schedule: Any, stage: Any, arguments: dict[str, Any]) -> list[Length]:
        """Only the first stage's rank has the first input, so each stage hands these on."""
        if stage.is_first:
            pairs = zip(
                *schedule._check_inputs(*map(arguments.get, ("arg_mbs", "kwarg_mbs"))), strict=True
            )
            lengths = [Length.of(Arguments(*pair), self._settings.varying_dims) for pair in pairs]
        else:
            lengths = current().take_over("lengths")
        current().hand_on("lengths", lengths)
        return lengths

    def _solo_setup(self, stage: Any, lengths: list[Length]) -> dict[str, Any]:
        overrides = self._setup["overrides"] | {"PRESHAPE_REPORT": "", "PRESHAPE_SAVE_PLAN": ""}
        if staging := current().staging:
            overrides["PRESHAPE_CACHE_DIR"] = f"{staging}/preshape"
        if lengths and not self._settings.varying_dims:
            # The job will know from the cache that the length varies, and compile for that at once.
            overrides["PRESHAPE_VARYING_DIMS"] = str(lengths[0].dimension)
        return self._setup | {
            "overrides": overrides,
            "alone": stage.stage_index,
            "stage_ranks": [0] * stage.num_stages,
            "schedule": "a schedule",
            "obstacle": self._adapter.obstacle(stage),
            "primes": True,
            "compiles": bool(lengths) or warmth_of(stage.submod).compiled,
            "whole_job": stage.group_size == dist.get_world_size(),
            "timeout": 3600,
        }


def _find_stage(schedule: Any) -> Any:
    task, stages = current(), {stage.stage_index: stage for stage in topology.stages_of(schedule)}
    some = next(iter(stages.values()))
    layout = [topology.global_rank(some, index) for index in range(some.num_stages)]
    expected = [
        index for index, rank in enumerate(task.layout or layout) if rank == dist.get_rank()
    ]
    if expected != sorted(stages) or layout != (task.layout or layout):
        raise Error(
            f"preshape: this rank has stages {sorted(stages)} of {some.num_stages}, but a pipeline "
            f"on ranks {sorted(set(task.layout or layout))} needs it to have {expected}"
        )
    peers = parallel.tensor_parallel_ranks(modules_of(some.submod))
    if task.stage not in stages:
        task.end(layout=layout, peers=peers)
    task.say(layout=layout, peers=peers)
    return stages[task.stage]


@contextmanager
def _in_mode(schedule: Any, stage: Any, training: bool) -> Iterator[None]:
    """The trainer's first step is run as it is, and the other mode as trainers usually enter it."""
    if training == schedule._has_backward:
        yield
        return
    schedule._has_backward = stage.has_backward = training
    stage.submod.train(training)
    with torch.inference_mode(False), torch.set_grad_enabled(training):
        yield


def _at_length(arguments: dict[str, Any], lengths: list[Length], length: int) -> dict[str, Any]:
    return arguments | {
        name: [each.changed(value, length) for each, value in zip(lengths, values, strict=True)]
        for name in ("arg_mbs", "kwarg_mbs", "target_mbs")
        if (values := arguments.get(name))
    }


def _reset_peak(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _peak(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0
