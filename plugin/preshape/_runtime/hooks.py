"""Attaches preshape to one schedule, or to every schedule in the process."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.distributed.pipelining import schedules

from .._native import Error, call
from .._patches import Patches
from .attachment import Attachment, Options

__all__ = ["Options"]

_ATTRIBUTE = "_preshape"
_listeners: list[Callable[[Any], None]] = []
_patches = Patches()
_options: Options | None = None
_automatic: weakref.WeakSet[Any] = weakref.WeakSet()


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


def _attach_automatically(schedule: Any) -> None:
    if _options is not None and _ATTRIBUTE not in vars(schedule):
        setattr(schedule, _ATTRIBUTE, Attachment(schedule, _options))
        _automatic.add(schedule)


def enable(options: Options) -> None:
    global _options
    disable()
    if call("activation", json.dumps(options.overrides)) != "off":
        _options = options
        listen(_attach_automatically)


def follow_environment() -> None:
    if _options is None:
        enable(Options({}))


def disable() -> None:
    global _options
    _options = None
    for schedule in list(_automatic):
        vars(schedule).pop(_ATTRIBUTE)._detach()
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
    attachment = attachment_of(schedule)
    if attachment is None:
        attachment = Attachment(schedule, Options({"PRESHAPE": "1"}))
        setattr(schedule, _ATTRIBUTE, attachment)
    _automatic.discard(schedule)
    attachment._configure(options, prime_inputs)
    return attachment
