"""Takes the place of the trainer's first step: rehearses one stage, and ends the process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..._core.machine import Setup
from ..._core.pipeline import Pipeline
from ..._live import parallel
from ..._live.arguments import Arguments
from ..._live.key import modules_of
from ..._native import Error
from ..._warm import setting
from ..._warm.batches import Length
from ..._warm.task import current
from ..._warm.turn import Measure, Turn, announce, conclude, overrides_for
from .. import flags, topology
from ..host import ScheduleHost
from ..step_runner import StepRunner
from ..topology import Schedule, TorchStage
from .measurements import Measurements
from .single_stage import SingleStageExecutor


class RehearsalRunner(StepRunner):
    def initialize(self, schedule: Schedule, *_: Any, **__: Any) -> None:
        """There is no warm-up round, and nobody to join."""

    def step(
        self, schedule: Schedule, run: Any, arguments: dict[str, Any], told: bool | None
    ) -> NoReturn:
        conclude(lambda: self._rehearse(schedule, _find_stage(schedule), arguments, told))

    def _rehearse(
        self, schedule: Schedule, stage: TorchStage, arguments: dict[str, Any], told: bool | None
    ) -> tuple[dict[str, Any], Measure]:
        task, device = current(), torch.device(stage.device)
        turn = Turn(self._settings.cache_dir, device)
        lengths = self._lengths(schedule, stage, arguments) if task.lengths else []
        host = _SingleStageHost(schedule, self._version, stage)
        pipeline = Pipeline(host, self._single_stage_setup(host, lengths))
        self.mode = pipeline.machine.join()
        if self.mode != "planned":
            raise Error(f"preshape: {host.obstacle()}, so it is left to PyTorch")
        if self._checkpoint:
            pipeline.machine.call("restore", self._checkpoint)
        collectives, first = turn.start_running(), schedule._has_backward
        # A job that evaluates first goes on to train.
        both = task.evaluate if first else schedule._loss_fn is not None
        measurements = Measurements(host, pipeline.machine)
        for training in [first, not first][: 1 + both]:
            with _in_mode(schedule, stage, training):
                for length in [None, *task.lengths]:
                    name = announce(training, length)
                    given = _at_length(arguments, lengths, length) if length else arguments
                    step = host.step(given)
                    step.told_probe, told = told, None
                    self._describe(host, step)
                    executor = SingleStageExecutor(pipeline, host, step, name, collectives)
                    executor.run()
                    flags.mark(schedule, True)
                    # The estimate is of training, if the job trains.
                    is_estimated = training or not (first or both)
                    if task.measure and is_estimated and length in (None, *task.measured_lengths):
                        measurements.add(length or _one(lengths), given, executor)
                    if training == first:
                        findings = executor.findings()
        others = [each for each in setting.schedules if each is not schedule]
        names = sorted(type(each).__name__ for each in others)
        return findings | turn.findings() | {"other_schedules": names}, measurements.take

    def _lengths(
        self, schedule: Schedule, stage: TorchStage, arguments: dict[str, Any]
    ) -> list[Length]:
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

    def _single_stage_setup(self, host: ScheduleHost, lengths: list[Length]) -> Setup:
        overrides = overrides_for(self._setup.overrides)
        if lengths and not self._settings.varying_dims:
            # The job will know from the cache that the length varies, and compile for that at once.
            overrides["PRESHAPE_VARYING_DIMS"] = str(lengths[0].dimension)
        index, compiles = host.stages[0].index, bool(lengths)
        return Setup(overrides, self._setup.plan, host.obstacle(), True, compiles, index)


class _SingleStageHost(ScheduleHost):
    """Shows one of the schedule's stages, as if all the pipeline's stages were on this rank."""

    def __init__(self, schedule: Schedule, version: Any, stage: TorchStage) -> None:
        super().__init__(schedule, version)
        self.torch_stages = [stage]
        self.stages = [each for each in self.stages if each.index == stage.stage_index]

    def stage_ranks(self) -> list[int]:
        return [0] * self.torch_stages[0].num_stages


def _find_stage(schedule: Schedule) -> Any:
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
def _in_mode(schedule: Schedule, stage: TorchStage, training: bool) -> Iterator[None]:
    """The trainer's first step is run as it is, and the other mode as trainers usually enter it."""
    if training == schedule._has_backward:
        yield
        return
    schedule._has_backward = stage.has_backward = training
    stage.submod.train(training)
    with torch.inference_mode(False), torch.set_grad_enabled(training):
        yield


def _one(lengths: list[Length]) -> int | None:
    """The length of the first batch, if it is known and all its microbatches have it."""
    found = {each.shape[each.dimension] for each in lengths}
    return found.pop() if len(found) == 1 else None


def _at_length(arguments: dict[str, Any], lengths: list[Length], length: int) -> dict[str, Any]:
    return arguments | {
        name: [each.changed(value, length) for each, value in zip(lengths, values, strict=True)]
        for name in ("arg_mbs", "kwarg_mbs", "target_mbs")
        if (values := arguments.get(name))
    }
