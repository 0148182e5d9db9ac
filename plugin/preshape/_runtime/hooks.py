"""Attaches preshape to one schedule, or to every schedule in the process."""

from __future__ import annotations

import inspect
import json
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch.distributed.pipelining import schedules

from .._native import Error, call
from .._patches import Patches
from .attachment import Attachment, Options
from .machine import Activation

__all__ = ["Options"]

_ATTRIBUTE = "_preshape"
_listeners: list[Callable[[Any], None]] = []
_patches = Patches()
_options: Options | None = None
_automatic: weakref.WeakSet[Any] = weakref.WeakSet()


@cache
def check_schedules() -> None:
    """Raises if the extension does not load, or if the methods that `listen` wraps are gone."""
    call("version")
    for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        inspect.signature(kind.step)


def listen(listener: Callable[[Any], None]) -> None:
    """Calls `listener(schedule)` when any schedule is made, and before each of its steps."""
    if listener in _listeners:
        return
    _listeners.append(listener)
    if len(_listeners) > 1:
        return

    def notifying(method: Any) -> Any:
        @wraps(method)
        def notify(schedule: Any, *args: Any, **kwargs: Any) -> Any:
            for each in _listeners:
                each(schedule)
            return method(schedule, *args, **kwargs)

        return notify

    # Trainers replace `step`, and may call enable() after they have made the schedule.
    for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        for name in ("__init__", "step"):
            _patches.set(kind, name, notifying(getattr(kind, name)))


def _attach(schedule: Any, options: Options) -> Attachment:
    attachment = Attachment(options)
    setattr(schedule, _ATTRIBUTE, attachment)
    attachment._hold(schedule)
    return attachment


def _attach_automatically(schedule: Any) -> None:
    if _options is not None and _ATTRIBUTE not in vars(schedule):
        _attach(schedule, _options)
        _automatic.add(schedule)


def enable(options: Options) -> None:
    global _options
    disable()
    if call("activation", json.dumps(options.overrides)) != Activation.OFF:
        _options = options
        listen(_attach_automatically)


def follow_environment() -> None:
    if _options is None:
        enable(Options({}))


def disable() -> None:
    global _options
    _options = None
    for schedule in list(_automatic):
        vars(schedule).pop(_ATTRIBUTE)._release(schedule)
    _automatic.clear()
    if _attach_automatically in _listeners:
        _listeners.remove(_attach_automatically)
    if not _listeners:
        _patches.undo()


def attachment_of(schedule: Any) -> Attachment | None:
    if not isinstance(schedule, schedules._PipelineSchedule):
        raise Error(f"preshape: expected a pipeline schedule, but got {type(schedule).__name__}")
    _attach_automatically(schedule)
    return vars(schedule).get(_ATTRIBUTE)


def attach(schedule: Any, options: Options, prime_inputs: Any) -> Attachment:
    attachment = attachment_of(schedule) or _attach(schedule, Options({"PRESHAPE": "1"}))
    _automatic.discard(schedule)
    attachment._configure(options, prime_inputs)
    return attachment
