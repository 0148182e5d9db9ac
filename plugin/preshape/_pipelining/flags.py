"""The attributes of a schedule that say whether PyTorch has run its probe.

Trainers read them to learn whether an extra forward is still to come. NeMo Automodel, for one, then
rewinds its images after the first call.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from .topology import Schedule
from .versions import Version


class _Pending:
    """Stands in the forward's flag until the first step. The answer depends on the stages, which
    the trainer may still change, so it is worked out each time that it is read."""

    def __init__(self, schedule: Schedule, is_coming: Callable[[Schedule], bool]) -> None:
        self._schedule, self._is_coming = weakref.ref(schedule), is_coming

    def __bool__(self) -> bool:
        schedule = self._schedule()
        return schedule is not None and not self._is_coming(schedule)

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (False,)


def _names(schedule: Schedule) -> tuple[str, str]:
    if hasattr(schedule, "_stages"):
        return "_stages_forward_initialized", "_stages_backward_initialized"
    return "_stage_forward_initialized", "_stage_backward_initialized"


def defer(schedule: Schedule, is_coming: Callable[[Schedule], bool]) -> None:
    """Until `settle`, `is_coming` answers a trainer that asks about the probe."""
    if is_reset(schedule):
        setattr(schedule, _names(schedule)[0], _Pending(schedule, is_coming))


def settle(schedule: Schedule) -> None:
    """Gives the flag the value that it has without preshape."""
    if isinstance(getattr(schedule, name := _names(schedule)[0]), _Pending):
        setattr(schedule, name, False)


def is_reset(schedule: Schedule) -> bool:
    return getattr(schedule, _names(schedule)[0], None) is False


def mark(schedule: Schedule, initialized: bool) -> None:
    forward, backward = _names(schedule)
    setattr(schedule, forward, initialized)
    setattr(schedule, backward, initialized and schedule._has_backward)


def will_initialize(schedule: Schedule, version: Version) -> bool:
    """Whether PyTorch would set the stages up now, with a probe unless shapes are declared."""
    forward, backward = _names(schedule)
    return getattr(schedule, forward) is not True or (
        version.probes_again and getattr(schedule, backward) != schedule._has_backward
    )
