"""Runs each step of one pipeline: the core starts it, and then the trainer does its own work."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist

from ... import _bundle, _compile_keys, _trainers
from ..._native import Error, call
from ..machine import Settings, Setup, StepMode
from ..pipeline import Pipeline
from ..recorder import Recorder, is_capturing
from .executor import LateExecutor
from .host import LateHost

_FORECASTS = ("planned", "shadow")


class LateRunner:
    """It holds neither the model nor the process group, which a trainer may delete.

    The ranks join only when a step needs that, so a job with fixed shapes sends nothing new.
    """

    def __init__(self, host: LateHost, overrides: dict[str, str]) -> None:
        self.overrides = overrides
        self._settings = settings = Settings.read(overrides)
        self._recorder = Recorder(settings.report)
        self._pipeline: Pipeline | None = None
        has_peers = host.group.size() > 1 and dist.get_backend(host.group) != "fake"
        # None until the ranks have joined.
        self._mode: StepMode | None = None
        self._unjoined_mode: StepMode = "shadow" if settings.activation == "shadow" else "planned"
        if settings.activation == "measure" or not has_peers:
            self._mode = "stock"
        # The times of the first two training steps, and of the first two that only run forward.
        self._seconds: dict[bool, list[float]] = {True: [], False: []}
        # The kinds of step that have begun, even if they raised on this rank.
        self._begun: set[bool] = set()
        if settings.activation == "on":
            _compile_keys.stabilize()
            _bundle.use_in_job(settings, host.stages[0].device.type)

    def step(self, host: LateHost, obstacle: str) -> Any:
        """`obstacle` says why the host cannot move this step's tensors."""
        began, recorder, device = time.perf_counter(), self._recorder, host.stages[0].device
        recorder.start_step(device, host.training, is_capturing(device))
        seconds = self._seconds[host.training]
        may_prime = self._settings.forces_priming and host.training not in self._begun
        self._begun.add(host.training)
        with host.timing(recorder) if recorder.folder and recorder.steps == 1 else nullcontext():
            if (host.exchanges_shapes or may_prime) and self._join(host, obstacle):
                result = self._run_with_machine(host, may_prime, obstacle, began)
            else:
                result = self._run_without(host, self._mode or self._unjoined_mode)
        _bundle.report_use()
        if len(seconds) < 2:
            seconds.append(time.perf_counter() - began)
            advises = host.training and self._mode in (None, *_FORECASTS) and dist.get_rank() == 0
            if advises and len(seconds) == 2:
                why = obstacle or host.prime_obstacle(now=False)
                call("advise_priming", json.dumps(self.overrides), *seconds, host.group.size(), why)
        return result

    def _run_without(self, host: LateHost, mode: StepMode) -> Any:
        result = host.run(host.iterators)
        if self._recorder.folder:
            self._recorder.end_step(None, mode)
        return result

    def _join(self, host: LateHost, obstacle: str) -> bool:
        """Returns whether the machine takes part in this step."""

        def join() -> None:
            setup = Setup(self.overrides, obstacle=obstacle, late_inputs=True)
            self._pipeline = self._pipeline or Pipeline(host, setup)
            self._mode = self._pipeline.machine.join()

        if self._mode is None:
            with self._recorder.span("agreement"):
                self._attempt(join)
        return self._mode in _FORECASTS

    def _attempt(self, work: Callable[[], Any]) -> Any:
        try:
            return None if self._mode == "stock" else work()
        except Error as error:
            if self._settings.activation != "shadow":
                raise
            self._mode = "stock"
            _trainers.leave_alone(str(error).removeprefix("preshape: "))
            return None

    def _run_with_machine(
        self, host: LateHost, may_prime: bool, obstacle: str, began: float
    ) -> Any:
        assert self._pipeline is not None
        recorder, shadow = self._recorder, self._attempt if self._mode == "shadow" else None
        executor = LateExecutor(self._pipeline, host, may_prime, obstacle)
        with executor:
            if not self._attempt(executor.begin) and not shadow:
                return self._run_without(host, "fallback")
            takes_over = host.exchanges_shapes and self._mode != "stock"
            if not takes_over:
                # The machine sees no transfer, so it could not tell how far a failed step came.
                self._attempt(executor.finish)
            with host.taking_over(executor, recorder, shadow) if takes_over else nullcontext():
                recorder.own_seconds += time.perf_counter() - began
                result = host.run(executor.iterators())
            began = time.perf_counter()
            if takes_over:
                self._attempt(executor.finish)
        recorder.own_seconds += time.perf_counter() - began
        if recorder.folder or shadow:
            recorder.end_step(None if self._mode == "stock" else executor.machine)
        return result
