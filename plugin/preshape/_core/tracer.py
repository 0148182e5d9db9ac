"""One stage's trace, in a child process."""

from __future__ import annotations

from functools import partial
from typing import Any

from .._live.child import Child, Lost
from .._live.device_queries import ask_device
from .._live.trace import Request, failure, trace
from .host import Stage


class Tracer:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._failure = ""

    def start(self, stage: Stage, request: Request, background: bool) -> None:
        ask_device(stage.device)
        try:
            self._child = Child(partial(trace, stage, request), background)
        except OSError as error:
            self._child, self._failure = None, f"no process could be forked: {error.strerror}"

    def collect(self, seconds: float) -> dict[str, Any] | None:
        """The findings or the failure; None while the trace is under way.

        A failure is "external" if its cause lies outside the stage, and must then not be cached.
        """
        if self._child is None:
            return failure(self._failure, external=True)
        try:
            return self._child.result(seconds)
        except Lost as lost:
            return failure(str(lost), external=lost.external)
