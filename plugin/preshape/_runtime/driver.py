"""Runs each step of one schedule: lets the machine start it, then lets the schedule do its work."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch.distributed as dist

from .._native import Error
from .._patches import Patches
from . import stock, topology, traced
from .adapters import Adapter
from .executor import Executor, StageState
from .links import Links
from .machine import Activation, Machine, Mode, Settings
from .priming import Primer
from .recorder import Recorder
from .warmth import warmth_of

# How long a failed transfer waits for the reason that its peer may have left.
_REASON_SECONDS = 0.2


class Driver:
    """It holds neither the schedule nor its stages, which a trainer may delete or copy."""

    def __init__(
        self,
        adapter: Adapter,
        settings: Settings,
        setup: dict[str, Any],
        checkpoint: Any,
        samples: Any,
    ) -> None:
        """`setup` has the fields of pp/protocol's Setup that do not come from the schedule."""
        self.machine: Machine | None = None
        self.recorder = Recorder(settings.report)
        self._adapter, self._settings, self._setup = adapter, settings, setup
        self._checkpoint = checkpoint
        self._primer = Primer(adapter, settings.prime, samples)
        self._states: MutableMapping[Any, StageState] = weakref.WeakKeyDictionary()
        # None until the ranks have joined.
        self._mode = Mode.STOCK if settings.activation == Activation.MEASURE else None
        self._measures = self._mode is not None
        self._carrying = False

    def leave_to_pytorch(self) -> None:
        self._mode, self._measures = Mode.STOCK, False

    def initialize(
        self, schedule: Any, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """In place of the warm-up round, which a trainer may also ask for outside a step."""
        if self._join(schedule) == Mode.PLANNED:
            self.mark_initialized(schedule, True)
        elif not self._carrying:
            with self.recorder.span("probe"), self.recorder.counting(forwards=True):
                if (
                    self._mode != Mode.SHADOW
                    or self.machine is None
                    or not stock.will_probe(schedule, self._adapter)
                ):
                    return method(*args, **kwargs)
                with stock.timing_probe(topology.stages_of(schedule), self.machine):
                    return method(*args, **kwargs)
        return None

    def mark_initialized(self, schedule: Any, value: bool) -> None:
        """Trainers read these flags to learn whether a probe forward is still to come."""
        if self._mode == Mode.PLANNED:
            forward, backward = topology.initialized_flags(schedule)
            setattr(schedule, forward, value)
            setattr(schedule, backward, value and schedule._has_backward)

    def step(self, schedule: Any, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        stages = topology.stages_of(schedule)
        with self.recorder.step(stages, schedule._has_backward), Patches() as patches:
            if self._join(schedule) != Mode.STOCK:
                return self._with_machine(schedule, stages, run, arguments, patches)
            if self._measures:
                for stage in stages:
                    stock.refuse_new_shapes(stage, self._adapter, patches)
            return self._without_machine(run, patches)

    def _join(self, schedule: Any) -> Mode:
        if self._mode is None:
            try:
                with self.recorder.span("agreement"):
                    self.machine = self.machine or self._open(schedule)
                    self._mode = self.machine.join()
            except Error as error:
                if self._settings.activation != Activation.SHADOW:
                    raise
                self._give_up(error)
        assert self._mode is not None
        return self._mode

    def _open(self, schedule: Any) -> Machine:
        stages = topology.stages_of(schedule)
        links = Links.of(topology.group_of(stages[0]))
        setup = {
            "stage_ranks": topology.stage_ranks(stages[0]),
            "schedule": "a schedule",
            "obstacle": max(map(self._adapter.obstacle, stages)),
            "primes": any(map(self._primer.wants, stages)),
            "compiles": any(warmth_of(stage.submod).compiled for stage in stages),
            "whole_job": stages[0].group_size == dist.get_world_size(),
            "timeout": links.timeout(),
        }
        machine = Machine(links, setup | self._setup)
        if self._checkpoint is not None:
            machine.ask("restore", self._checkpoint)
        return machine

    def _give_up(self, error: Exception) -> None:
        stock.give_up(error, self.machine)
        self._mode = Mode.STOCK

    def _without_machine(self, run: Callable[[], Any], patches: Patches) -> Any:
        self.recorder.time_compute(patches)
        result = run()
        self.recorder.report(None)
        return result

    def _with_machine(
        self,
        schedule: Any,
        stages: list[Any],
        run: Callable[[], Any],
        arguments: dict[str, Any],
        patches: Patches,
    ) -> Any:
        machine, mode, recorder = self.machine, self._mode, self.recorder
        assert machine is not None and mode is not None
        began = time.perf_counter()
        for stage in stages:
            if stage not in self._states:
                self._states[stage] = StageState.of(stage)
        executor = Executor(
            schedule,
            {stage.stage_index: stage for stage in stages},
            {stage.stage_index: self._states[stage] for stage in stages},
            self._adapter,
            machine,
            recorder,
            self._primer,
            arguments,
        )
        onlooker = stock.Onlooker(machine, executor.perform)
        try:
            try:
                self._carrying = executor.begin(mode)
            except Error as error:
                if mode != Mode.SHADOW:
                    raise
                self._give_up(error)
                return self._without_machine(run, patches)
            if self._carrying:
                executor.carry(patches)
                for stage in filter(traced.is_traced, stages):
                    traced.watch_sizes(stage, self._settings.strict, patches)
            elif mode == Mode.SHADOW:
                for stage in stages:
                    onlooker.install(stage, patches)
            recorder.time_compute(patches)
            recorder.own_seconds += time.perf_counter() - began
            result = run()
        except BaseException as error:
            machine.abandon()
            if mode == Mode.PLANNED:
                _explain(error, machine.links, stages)
            raise
        finally:
            self._carrying = False
        began = time.perf_counter()
        try:
            if onlooker.gave_up:
                self._mode = Mode.STOCK
            else:
                machine.finish(executor.perform)
        except Error as error:
            if mode != Mode.SHADOW:
                raise
            self._give_up(error)
        recorder.own_seconds += time.perf_counter() - began
        if self._settings.report or mode == Mode.SHADOW:
            recorder.report(machine if self._mode == mode else None)
        return result


def _explain(error: BaseException, links: Links, stages: list[Any]) -> None:
    """Turns a failed transfer into the reason that a peer left behind, if one did."""
    if isinstance(error, Error) or not isinstance(error, RuntimeError):
        return
    # PyTorch gives a cause to what a stage raises, and that is this rank's own affair.
    if error.__cause__ is not None:
        return
    if reason := links.failure(_REASON_SECONDS):
        raise Error(f"preshape: {reason}") from error
    if hasattr(error, "add_note"):
        ranks = " and ".join(f"rank {rank}" for rank in topology.neighbour_ranks(stages))
        error.add_note(f"preshape: rank {dist.get_rank()} exchanges tensors with {ranks}")
