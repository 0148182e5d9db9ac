"""What preshape attaches to one schedule."""

from __future__ import annotations

import inspect
import json
import os
import uuid
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from .. import _bundle, _compile_keys
from .._core.host import Step
from .._core.machine import Machine, Settings, Setup
from .._core.pipeline import promises_priming
from .._native import Error, call
from .._plan import Plan
from . import flags, overrides, topology, traced, versions
from .host import ScheduleHost
from .step_runner import StepRunner
from .ties.parted import warn_of_parted_tie
from .topology import Schedule

_live: MutableMapping[str, Attachment] = weakref.WeakValueDictionary()


class Attachment:
    """What `attach` returns. It is `Stateful`, so torch.distributed.checkpoint can save it.

    It looks at the stages only at the first step, since trainers wrap, freeze and replace their
    modules after they build the schedule. Copies of the schedule in one process share it.
    """

    def __init__(self, setup: Setup, restored: str = "") -> None:
        self._setup, self._restored = setup, restored
        self._prime_inputs: Any = None
        self._runner: StepRunner | None = None
        self._started = self._detached = False
        self._told_probe: bool | None = None
        self._name = uuid.uuid4().hex
        _live[self._name] = self

    def plan(self) -> Plan:
        """The plan that was given, or after a step the one that was traced or learnt."""
        if self._machine is None:
            raise Error("preshape: there is no plan before the first step")
        return Plan.from_json(self._machine.call("plan"))

    def state_dict(self) -> dict[str, str]:
        """All that is known about the pipeline's shapes. It is the same on each of its ranks."""
        return {
            "plan": self._restored if self._machine is None else self._machine.call("checkpoint")
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it on every rank before the first step, which then starts warm."""
        if not isinstance(state.get("plan"), str):
            raise Error("preshape: this state_dict holds no plan")
        if not state["plan"]:
            return
        plan = call("checkpoint_plan", state["plan"])
        self._restored = state["plan"]
        if plan and self._setup.plan is None and not self._settings().has_plan:
            self._setup = replace(self._setup, plan=plan)
        if self._machine is not None:
            self._machine.call("restore", self._restored)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._name, self._setup, self._restored)

    @property
    def _machine(self) -> Machine | None:
        return self._runner.machine if self._runner else None

    def _hold(self, schedule: Schedule) -> None:
        overrides.wrap(schedule, "_step_microbatches", self._step)
        overrides.wrap(schedule, topology.initializer_name(schedule), self._initialize)
        flags.defer(schedule, self._probe_is_coming)

    def _release(self, schedule: Schedule) -> None:
        flags.settle(schedule)
        if self._runner is not None and self._runner.mode == "planned":
            flags.mark(schedule, False)
        self._detached = True
        overrides.unwrap(schedule, "_step_microbatches")
        overrides.unwrap(schedule, topology.initializer_name(schedule))

    def _configure(self, setup: Setup, prime_inputs: Any) -> None:
        if setup.plan is None and not setup.overrides and prime_inputs is None:
            return
        self._runner, self._started = None, False
        plan = None if "PRESHAPE_PLAN" in setup.overrides else setup.plan or self._setup.plan
        self._setup = Setup(self._setup.overrides | setup.overrides, plan)
        if prime_inputs is not None:
            self._prime_inputs = prime_inputs

    def _bind(self, shapes: list[list[list[int]]]) -> None:
        if self._machine is not None:
            self._machine.call("bind", json.dumps(shapes))

    def _settings(self) -> Settings:
        return Settings.read(self._setup.overrides)

    def _probe_is_coming(self, schedule: Schedule) -> bool:
        """The first step is then held to this answer."""
        version = versions.choose()
        if version is None or self._settings().activation != "on":
            return True
        host = ScheduleHost(schedule, version)
        if host.obstacle() or dist.get_backend(host.group) == "fake":
            return True
        given: dict[int, list[Any]] = {stage.index: [] for stage in host.stages}
        step = Step(schedule._has_backward, given, stock_probes=not host.declares())
        self._told_probe = promises_priming(host, step, self._setup)
        return self._told_probe

    def _step(
        self, schedule: Schedule, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if (runner := self._runner_for(schedule)) is None:
            return method(*args, **kwargs)
        kind: type = type(schedule)
        arguments = dict(zip(_parameters(kind), args, strict=False)) | kwargs
        flags.settle(schedule)
        told, self._told_probe = self._told_probe, None
        result = runner.step(schedule, partial(method, *args, **kwargs), arguments, told)
        _bundle.report_use()
        return result

    def _initialize(
        self, schedule: Schedule, method: Callable[..., Any], *args: Any, **kw: Any
    ) -> Any:
        flags.settle(schedule)
        runner, run = self._runner_for(schedule), partial(method, *args, **kw)
        return run() if runner is None else runner.initialize(schedule, run)

    def _runner_for(self, schedule: Schedule) -> StepRunner | None:
        if not self._started:
            self._runner = self._start(schedule)
            self._started = True
        return None if self._detached else self._runner

    def _start(self, schedule: Schedule) -> StepRunner | None:
        settings, stages, version = (
            self._settings(),
            topology.stages_of(schedule),
            versions.choose(),
        )
        if version is None:
            reason = (
                f"the pipeline code of PyTorch {torch.__version__} is not one that preshape knows"
            )
            if settings.strict:
                raise Error(f"preshape: {reason} (PRESHAPE_STRICT is set)")
            call("warn", f"{reason}; every rank uses the warm-up round instead")
            return None
        warn_of_parted_tie(stages)
        runner_class = StepRunner
        if settings.activation == "on":
            _compile_keys.stabilize()
        if os.environ.get("PRESHAPE_REHEARSAL"):
            from .rehearsal.runner import RehearsalRunner

            runner_class = RehearsalRunner
        elif settings.activation == "on":
            _bundle.use_in_job(settings, torch.device(stages[0].device).type)
        runner = runner_class(version, settings, self._setup, self._restored, self._prime_inputs)
        # Stages from pipeline() have no warm-up round to shadow, and a fake group has no peers.
        shadows = settings.activation == "shadow" and any(map(traced.is_traced, stages))
        if shadows or dist.get_backend(stages[0].group) == "fake":
            runner.leave_to_pytorch()
        return runner


@cache
def _parameters(schedule_class: type[Schedule]) -> list[str]:
    """Those of PyTorch's own `_step_microbatches`, which a subclass may take as `*args`."""
    base = next(each for each in schedule_class.__mro__ if each.__module__.startswith("torch."))
    return list(inspect.signature(base._step_microbatches).parameters)[1:]  # type: ignore[attr-defined]


def _find(name: str, setup: Setup, restored: str) -> Attachment:
    return _live.get(name) or Attachment(setup, restored)
