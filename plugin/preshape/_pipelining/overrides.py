"""Wraps methods of one schedule, so that it can still be freed at once, copied and pickled."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from .topology import Schedule

# Called as wrapper(schedule, method, *args, **kwargs). A copy of the schedule gets a copy of it.
Wrapper = Callable[..., Any]


class _Override:
    def __init__(self, schedule: Schedule, name: str, wrapper: Wrapper) -> None:
        self._schedule, self._name, self.wrapper = weakref.ref(schedule), name, wrapper
        self.previous = vars(schedule).get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        schedule = self._schedule()
        if schedule is None:
            raise ReferenceError(f"{self._name} was kept, but its schedule has been deleted")
        method = self.previous or partial(getattr(type(schedule), self._name), schedule)
        return self.wrapper(schedule, method, *args, **kwargs)


def wrap(schedule: Schedule, name: str, wrapper: Wrapper) -> None:
    if not isinstance(vars(schedule).get("__reduce_ex__"), _Override):
        schedule.__reduce_ex__ = _Override(schedule, "__reduce_ex__", _reduce)
    setattr(schedule, name, _Override(schedule, name, wrapper))


def unwrap(schedule: Schedule, name: str) -> None:
    """If the trainer has wrapped the method since, the wrapper stays, and must do nothing."""
    override = vars(schedule).get(name)
    if isinstance(override, _Override):
        delattr(schedule, name)
        if override.previous is not None:
            setattr(schedule, name, override.previous)


def _reduce(schedule: Schedule, _method: Any, _protocol: int) -> tuple[Any, ...]:
    state = dict(getattr(schedule, "__getstate__", partial(vars, schedule))())
    del state["__reduce_ex__"]
    overrides = {name: item for name, item in state.items() if isinstance(item, _Override)}
    wrappers = {name: state.pop(name).wrapper for name in overrides}
    return _revive, (type(schedule), wrappers), state


def _revive(kind: Any, wrappers: dict[str, Wrapper]) -> Any:
    schedule = kind.__new__(kind)
    for name, wrapper in wrappers.items():
        wrap(schedule, name, wrapper)
    return schedule
