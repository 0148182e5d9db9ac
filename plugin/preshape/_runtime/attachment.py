"""preshape's hold on one schedule."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage

from .._native import Error, call
from .._patches import Patches
from .._plan import Plan
from . import adapters
from .driver import Driver
from .stock import Stock


@dataclass
class Options:
    # Values that take the place of environment variables, by the variables' names.
    overrides: dict[str, str]
    # A plan as JSON text.
    plan: str | None = None


class Attachment:
    """What `attach` returns. It is `Stateful`, so torch.distributed.checkpoint can save it.

    It looks at the stages only at the first step, since trainers wrap, freeze and replace their
    modules after they build the schedule.
    """

    def __init__(self, schedule: Any, options: Options) -> None:
        self._schedule, self._options = schedule, options
        self._prime_inputs: Any = None
        self._driver: Stock | None = None
        self._started = False
        self._restored: str | None = None
        self._patches = Patches()
        self._run = schedule._step_microbatches
        self._names = list(inspect.signature(self._run).parameters)
        self._patches.set(schedule, "_step_microbatches", self._step)

    def plan(self) -> Plan:
        """The plan that was given, or after a step the one that tracing found."""
        if not isinstance(self._driver, Driver):
            raise Error("preshape: there is no plan before the first step")
        return Plan.from_json(self._driver.planner.ask("plan"))

    def state_dict(self) -> dict[str, str]:
        """All that is known about the pipeline's shapes. It is the same on each of its ranks."""
        if isinstance(self._driver, Driver):
            return {"plan": self._driver.planner.ask("save")}
        return {"plan": self._restored or ""}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it on every rank before the first step, which then starts warm."""
        if not isinstance(state.get("plan"), str):
            raise Error("preshape: this state_dict holds no plan")
        if not state["plan"]:
            return
        options = self._options
        plan = call("agreement_restore", state["plan"], json.dumps(options.overrides))
        self._restored = state["plan"]
        if plan and options.plan is None and not self._settings()["has_plan"]:
            self._options = Options(options.overrides, plan)

    def _configure(self, options: Options, prime_inputs: Any) -> None:
        if options.plan is None and not options.overrides and prime_inputs is None:
            return
        self._stop()
        plan = None if "PRESHAPE_PLAN" in options.overrides else options.plan or self._options.plan
        self._options = Options(self._options.overrides | options.overrides, plan)
        if prime_inputs is not None:
            self._prime_inputs = prime_inputs

    def _bind(self, shapes: list[list[list[int]]]) -> None:
        if isinstance(self._driver, Driver):
            self._driver.planner.ask("bind", json.dumps(shapes))

    def _detach(self) -> None:
        self._stop()
        self._patches.undo()

    def _stop(self) -> None:
        if self._driver is not None:
            self._driver.close()
        self._driver, self._started = None, False

    def _settings(self) -> dict[str, Any]:
        return json.loads(call("settings", json.dumps(self._options.overrides)))

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._started:
            self._driver = self._start()
            self._started = True
        if self._driver is None:
            return self._run(*args, **kwargs)
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        return self._driver.step(partial(self._run, *args, **kwargs), arguments)

    def _start(self) -> Stock | None:
        options, settings = self._options, self._settings()
        stages = adapters.stages_of(self._schedule)
        adapter = adapters.choose()
        if adapter is None:
            reason = (
                f"the pipeline code of PyTorch {torch.__version__} is not one that preshape knows"
            )
            if settings["strict"]:
                raise Error(f"preshape: {reason} (PRESHAPE_STRICT is set)")
            call("warn", f"{reason}; every rank uses the warm-up round instead")
            return None
        # Stages from PyTorch's tracer have no warm-up round, and a fake group has no peers.
        if (
            call("activation", json.dumps(options.overrides)) == "measure"
            or not all(isinstance(stage, PipelineStage) for stage in stages)
            or dist.get_backend(stages[0].group) == "fake"
        ):
            return Stock(self._schedule, settings["report"])
        return Driver(self._schedule, adapter, options.overrides, options.plan, self._prime_inputs)
