"""PyTorch's own start-up: timed, and made safe for a pipeline that has fallen back to it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .._live import parallel
from .._live.key import modules_of
from .._patches import Patches
from . import adapters
from .recorder import Recorder


class Stock:
    """Leaves a schedule's start-up to PyTorch, and records it.

    Stages and schedules are patched only while a step runs, since schedules may share a stage.
    """

    def __init__(self, schedule: Any, report: str) -> None:
        self._schedule = schedule
        self._stages = adapters.stages_of(schedule)
        self._recorder = Recorder(report, self._stages)

    def step(self, run: Callable[[], Any], _arguments: dict[str, Any]) -> Any:
        with Patches() as patches:
            self._recorder.begin_step(self._schedule._has_backward, patches)
            self._allow_round(patches, keep_gradients=False)
            result = run()
        self._recorder.end_step()
        return result

    def close(self) -> None:
        pass

    def _allow_round(self, patches: Patches, keep_gradients: bool) -> None:
        name = adapters.initializer_name(self._schedule)
        timed = partial(self._round, getattr(self._schedule, name), keep_gradients)
        patches.set(self._schedule, name, timed)

    def _round(self, initialize: Any, keep_gradients: bool, *args: Any, **kwargs: Any) -> None:
        # The round clears the gradients of sharded parameters.
        modules = [m for stage in self._stages if keep_gradients for m in modules_of(stage.submod)]
        with (
            parallel.gradients_set_aside(parallel.trained_parameters(modules)),
            self._recorder.span("probe"),
            self._recorder.counting(forwards=True),
        ):
            initialize(*args, **kwargs)
