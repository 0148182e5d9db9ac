"""Attaches preshape to one schedule, or to every schedule in the process."""

from __future__ import annotations

import gc
import inspect
import json
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch.distributed.pipelining import schedules

from .._core.machine import Setup
from .._native import call
from .._patches import Patches
from .attachment import Attachment
from .topology import Schedule, checked

__all__ = ["Setup"]

_ATTRIBUTE = "_preshape"
_listeners: list[Callable[[Schedule], None]] = []
_patches = Patches()
_setup: Setup | None = None
_automatic: weakref.WeakSet[Schedule] = weakref.WeakSet()


@cache
def check_schedules() -> None:
    """Raises if the extension does not load, or if the methods that `listen` wraps are gone."""
    call("version")
    for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        inspect.signature(kind.step)


def listen(listener: Callable[[Schedule], None]) -> None:
    """Calls `listener(schedule)` when any schedule is made, and before each of its steps."""
    if listener in _listeners:
        return
    _listeners.append(listener)
    if len(_listeners) > 1:
        return

    def announce(schedule: Schedule) -> None:
        for each in _listeners:
            each(schedule)

    def before(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def wrapper(schedule: Schedule, *args: Any, **kwargs: Any) -> Any:
            announce(schedule)
            return method(schedule, *args, **kwargs)

        return wrapper

    def after(method: Callable[..., None]) -> Callable[..., None]:
        @wraps(method)
        def wrapper(schedule: Schedule, *args: Any, **kwargs: Any) -> None:
            method(schedule, *args, **kwargs)
            announce(schedule)

        return wrapper

    # Trainers replace `step`, and may unpickle a schedule, so neither method alone is enough.
    for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        _patches.set(kind, "__init__", after(kind.__init__))
        _patches.set(kind, "step", before(kind.step))


def _existing_schedules() -> list[Schedule]:
    kinds = [schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def _attach(schedule: Schedule, setup: Setup) -> Attachment:
    attachment = Attachment(setup)
    setattr(schedule, _ATTRIBUTE, attachment)
    attachment._hold(schedule)
    return attachment


def _attach_automatically(schedule: Schedule) -> None:
    if _setup is not None and _ATTRIBUTE not in vars(schedule):
        _attach(schedule, _setup)
        _automatic.add(schedule)


def enable(setup: Setup) -> None:
    _enable(setup)
    # The trainer may ask one of these whether a probe is coming, before its first step.
    for schedule in _existing_schedules() if _setup is not None else ():
        _attach_automatically(schedule)


def _enable(setup: Setup) -> None:
    global _setup
    disable()
    if call("activation", json.dumps(setup.overrides)) != "off":
        _setup = setup
        listen(_attach_automatically)


def follow_environment() -> None:
    if _setup is None:
        _enable(Setup())


def disable() -> None:
    global _setup
    _setup = None
    for schedule in list(_automatic):
        vars(schedule).pop(_ATTRIBUTE)._release(schedule)
    _automatic.clear()
    if _attach_automatically in _listeners:
        _listeners.remove(_attach_automatically)
    if not _listeners:
        _patches.undo()


def attachment_of(schedule: Schedule) -> Attachment | None:
    _attach_automatically(checked(schedule))
    return vars(schedule).get(_ATTRIBUTE)


def attach(schedule: Schedule, setup: Setup, prime_inputs: Any) -> Attachment:
    attachment = attachment_of(schedule) or _attach(schedule, Setup({"PRESHAPE": "1"}))
    _automatic.discard(schedule)
    attachment._configure(setup, prime_inputs)
    return attachment
