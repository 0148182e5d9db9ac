"""Runs each step of one schedule: the core starts it, and then the schedule does its own work."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from .._core.executor import Executor
from .._core.host import Step
from .._core.machine import Machine, Settings, Setup, StepMode
from .._core.pipeline import Pipeline
from .._core.recorder import Recorder, is_capturing
from .._native import Error
from .._patches import Patches
from . import flags, measuring, stock, topology, traced
from .headers import allows_headers
from .host import ScheduleHost
from .stage_patches import StagePatches
from .topology import Schedule
from .versions import Version

# How long a failed transfer waits for the reason that its peer may have sent.
_REASON_SECONDS = 0.2


class StepRunner:
    """It holds neither the schedule nor its stages, which a trainer may delete or copy."""

    def __init__(
        self, version: Version, settings: Settings, setup: Setup, checkpoint: str, samples: Any
    ) -> None:
        self._version, self._settings, self._setup = version, settings, setup
        self._checkpoint, self._samples = checkpoint, samples
        self._recorder = Recorder(settings.report)
        self._pipeline: Pipeline | None = None
        self._group: Callable[[], dist.ProcessGroup | None] = lambda: None
        self._measures = settings.activation == "measure"
        # None until the ranks have joined.
        self.mode: StepMode | None = "stock" if self._measures else None
        self._carrying = self._marked = False

    @property
    def machine(self) -> Machine | None:
        return self._pipeline.machine if self._pipeline else None

    def leave_to_pytorch(self) -> None:
        self.mode, self._measures = "stock", False

    def initialize(self, schedule: Schedule, run: Callable[[], Any]) -> Any:
        """Takes the place of the warm-up round, which a trainer may also call outside a step."""
        if self._carrying:
            return None
        if self._join(host := ScheduleHost(schedule, self._version)) == "planned":
            self._skip_round(schedule)
            return None
        machine = self.machine if self.mode == "shadow" else None
        probes = machine is not None and flags.will_initialize(schedule, self._version)
        with (
            self._recorder.span("probe"),
            measuring.counting(self._recorder, host),
            stock.timing_probe(host, machine) if machine and probes else nullcontext(),
        ):
            return run()

    def step(
        self,
        schedule: Schedule,
        run: Callable[[], Any],
        arguments: dict[str, Any],
        told: bool | None,
    ) -> Any:
        """`told` is the answer that the trainer got, if it has asked whether a probe is coming."""
        began, host = time.perf_counter(), ScheduleHost(schedule, self._version)
        captured = is_capturing(device := host.stages[0].device)
        if self._settings.report or self.mode != "planned":
            self._recorder.start_step(device, schedule._has_backward, captured)
        with Patches() as patches:
            if self._join(host) == "stock":
                for stage in host.torch_stages if self._measures else ():
                    stock.refuse_new_shapes(stage, self._version, patches)
                return self._run_as_stock(host, run, patches)
            step = host.step(arguments)
            # A trainer that has reset the flag itself may have read it since.
            told = True if self._marked and flags.is_reset(schedule) else told
            step.captured, step.told_probe = captured, told
            self._describe(host, step)
            return self._run_with_machine(host, step, run, patches, began)

    def _skip_round(self, schedule: Schedule) -> None:
        if flags.will_initialize(schedule, self._version):
            self._version.initialize_without_probe(topology.stages_of(schedule))
            flags.mark(schedule, True)
        self._marked = True

    def _join(self, host: ScheduleHost) -> StepMode:
        if self.mode not in (None, "stock") and self._group() is not host.group:
            # The trainer has destroyed its process group, and made another.
            self.mode = self._pipeline = None
        if self.mode is None:
            try:
                with self._recorder.span("agreement"):
                    self._pipeline = self._pipeline or self._open(host)
                    self.mode = self._pipeline.machine.join()
            except Error as error:
                self._give_up(error, self._settings.activation == "shadow")
        assert self.mode is not None
        return self.mode

    def _open(self, host: ScheduleHost) -> Pipeline:
        headers = allows_headers(host.schedule, self._version)
        setup = replace(self._setup, obstacle=host.obstacle(), allows_headers=headers)
        pipeline, self._group = Pipeline(host, setup), weakref.ref(host.group)
        if self._checkpoint:
            pipeline.machine.call("restore", self._checkpoint)
        return pipeline

    def _describe(self, host: ScheduleHost, step: Step) -> None:
        """Adds what PyTorch itself would do in this step."""
        version = self._version
        initializes = flags.will_initialize(host.schedule, version)
        step.stock_probes = (initializes or step.told_probe is True) and not host.declares()
        if step.training and self._setup.plan is None and not self._settings.has_plan:
            for view in host.stages:
                view.differentiates_inputs = True
        if self._samples is not None:
            step.samples = host.samples(self._samples)
        for stage in host.torch_stages:
            if self.mode == "planned":
                step.declared[stage.stage_index] = version.declared_outputs(stage)
            elif version.declares(stage, step.training):
                step.stock_outputs[stage.stage_index] = version.declared_outputs(stage)
            elif not initializes:
                step.stock_outputs[stage.stage_index] = version.probed_outputs(stage)

    def _give_up(self, error: Error, is_shadow: bool) -> None:
        """Shadow mode never stops a job."""
        if not is_shadow:
            raise error
        stock.give_up(error, self.machine)
        self.mode = "stock"

    def _run_as_stock(self, host: ScheduleHost, run: Callable[[], Any], patches: Patches) -> Any:
        measuring.time_compute(self._recorder, host.torch_stages, patches)
        result = run()
        self._recorder.end_step(None)
        return result

    def _run_with_machine(
        self, host: ScheduleHost, step: Step, run: Callable[[], Any], patches: Patches, began: float
    ) -> Any:
        assert self._pipeline is not None
        mode, recorder, machine = self.mode, self._recorder, self._pipeline.machine
        with Executor(self._pipeline, host, step) as executor:
            try:
                with measuring.counting(recorder, host) if recorder.folder else nullcontext():
                    carries = executor.begin()
            except Error as error:
                self._give_up(error, mode == "shadow")
                return self._run_as_stock(host, run, patches)
            observer = None
            if carries:
                self._take_over(host, executor, patches)
            elif mode == "shadow":
                observer = stock.ShadowObserver(host, executor, patches)
            measuring.time_compute(recorder, host.torch_stages, patches)
            recorder.own_seconds += time.perf_counter() - began
            self._carrying = carries
            try:
                result = run()
            except RuntimeError as error:
                if mode == "planned":
                    _explain(error, machine, host)
                raise
            finally:
                self._carrying = False
            began = time.perf_counter()
            try:
                if observer is not None and observer.gave_up:
                    self.mode = "stock"
                else:
                    executor.finish()
            except Error as error:
                self._give_up(error, mode == "shadow")
        recorder.own_seconds += time.perf_counter() - began
        if self._settings.report or mode == "shadow":
            recorder.end_step(machine if self.mode == mode else None)
        return result

    def _take_over(self, host: ScheduleHost, executor: Executor, patches: Patches) -> None:
        if self.mode == "planned":
            self._skip_round(host.schedule)
        stages, transfers = host.torch_stages, executor.transfers()
        timed = self._settings.report
        with measuring.charging(self._recorder, stages, patches) if timed else nullcontext():
            for stage in stages:
                StagePatches(stage, host, transfers, executor.machine).install(patches)
        for stage in filter(traced.is_traced, stages):
            traced.watch_sizes(stage, self._settings.strict, patches)


def _explain(error: RuntimeError, machine: Machine, host: ScheduleHost) -> None:
    """Turns a failed transfer into the reason that a peer sent before it stopped, if one did."""
    # PyTorch gives a cause to whatever a stage raises, and that is no failed transfer.
    if isinstance(error, Error) or error.__cause__ is not None:
        return
    if reason := machine.links.failure(_REASON_SECONDS):
        raise Error(f"preshape: {reason}") from error
    if hasattr(error, "add_note"):
        ranks = " and ".join(f"rank {rank}" for rank in topology.neighbour_ranks(host.torch_stages))
        error.add_note(f"preshape: rank {dist.get_rank()} exchanges tensors with {ranks}")
