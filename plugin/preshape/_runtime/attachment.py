"""preshape's hold on one schedule."""

from __future__ import annotations

import inspect
import json
import os
import uuid
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from .._native import Error, call
from .._plan import Plan
from . import adapters, overrides, topology, traced
from .driver import Driver
from .machine import Activation, Machine, Settings

_live: MutableMapping[str, Attachment] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Options:
    # Values that take the place of environment variables, by the variables' names.
    overrides: dict[str, str]
    # A plan as JSON text.
    plan: str | None = None


class Attachment:
    """What `attach` returns. It is `Stateful`, so torch.distributed.checkpoint can save it.

    It looks at the stages only at the first step, since trainers wrap, freeze and replace their
    modules after they build the schedule. Copies of the schedule in one process share it.
    """

    def __init__(self, options: Options, restored: str = "") -> None:
        self._options, self._restored = options, restored
        self._prime_inputs: Any = None
        self._driver: Driver | None = None
        self._started = self._detached = False
        self._name = uuid.uuid4().hex
        _live[self._name] = self

    def plan(self) -> Plan:
        """The plan that was given, or after a step the one that was traced or learnt."""
        if self._machine is None:
            raise Error("preshape: there is no plan before the first step")
        return Plan.from_json(self._machine.ask("plan"))

    def state_dict(self) -> dict[str, str]:
        """All that is known about the pipeline's shapes. It is the same on each of its ranks."""
        return {"plan": self._restored if self._machine is None else self._machine.ask("save")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it on every rank before the first step, which then starts warm."""
        if not isinstance(state.get("plan"), str):
            raise Error("preshape: this state_dict holds no plan")
        if not state["plan"]:
            return
        plan = call("checkpoint_plan", state["plan"])
        self._restored = state["plan"]
        if plan and self._options.plan is None and not self._settings().has_plan:
            self._options = replace(self._options, plan=plan)
        if self._machine is not None:
            self._machine.ask("restore", self._checkpoint())

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._name, self._options, self._restored)

    @property
    def _machine(self) -> Machine | None:
        return self._driver.machine if self._driver else None

    def _checkpoint(self) -> Any:
        return json.loads(self._restored.removeprefix("\ufeff")) if self._restored else None

    def _hold(self, schedule: Any) -> None:
        overrides.wrap(schedule, "_step_microbatches", self._step)
        overrides.wrap(schedule, topology.initializer_name(schedule), self._initialize)

    def _release(self, schedule: Any) -> None:
        if self._driver is not None:
            self._driver.mark_initialized(schedule, False)
        self._detached = True
        overrides.unwrap(schedule, "_step_microbatches")
        overrides.unwrap(schedule, topology.initializer_name(schedule))

    def _configure(self, options: Options, prime_inputs: Any) -> None:
        if options.plan is None and not options.overrides and prime_inputs is None:
            return
        self._driver, self._started = None, False
        plan = None if "PRESHAPE_PLAN" in options.overrides else options.plan or self._options.plan
        self._options = Options(self._options.overrides | options.overrides, plan)
        if prime_inputs is not None:
            self._prime_inputs = prime_inputs

    def _bind(self, shapes: list[list[list[int]]]) -> None:
        if self._machine is not None:
            self._machine.bind(shapes)

    def _settings(self) -> Settings:
        return Settings.read(self._options.overrides)

    def _step(self, schedule: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (driver := self._driver_for(schedule)) is None:
            return method(*args, **kwargs)
        arguments = (
            dict(zip(_parameters(type(schedule)._step_microbatches), args, strict=False)) | kwargs
        )
        return driver.step(schedule, partial(method, *args, **kwargs), arguments)

    def _initialize(self, schedule: Any, method: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        if (driver := self._driver_for(schedule)) is None:
            return method(*args, **kw)
        return driver.initialize(schedule, method, *args, **kw)

    def _driver_for(self, schedule: Any) -> Driver | None:
        if not self._started:
            self._driver = self._start(schedule)
            self._started = True
        return None if self._detached else self._driver

    def _start(self, schedule: Any) -> Driver | None:
        settings, stages, adapter = (
            self._settings(),
            topology.stages_of(schedule),
            adapters.choose(),
        )
        if adapter is None:
            reason = (
                f"the pipeline code of PyTorch {torch.__version__} is not one that preshape knows"
            )
            if settings.strict:
                raise Error(f"preshape: {reason} (PRESHAPE_STRICT is set)")
            call("warn", f"{reason}; every rank uses the warm-up round instead")
            return None
        options = self._options
        setup = {"overrides": options.overrides, "plan": options.plan}
        kind = Driver
        if os.environ.get("PRESHAPE_REHEARSAL"):
            from .._rehearsal.stage import RehearsalDriver

            kind = RehearsalDriver
        elif settings.bundle and settings.activation == Activation.ON:
            from .._bundle import use

            speaks = os.environ.get("LOCAL_RANK", str(dist.get_rank())) == "0"
            use(settings.bundle, torch.device(stages[0].device).type, settings.cache_dir, speaks)
        driver = kind(adapter, settings, setup, self._checkpoint(), self._prime_inputs)
        # Stages from pipeline() have no warm-up round to shadow, and a fake group has no peers.
        shadows = settings.activation == Activation.SHADOW and any(map(traced.is_traced, stages))
        if shadows or dist.get_backend(stages[0].group) == "fake":
            driver.leave_to_pytorch()
        return driver


@cache
def _parameters(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _find(name: str, options: Options, restored: str) -> Attachment:
    return _live.get(name) or Attachment(options, restored)
