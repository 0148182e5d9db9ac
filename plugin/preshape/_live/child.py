"""Runs a function in a forked child, from which nothing comes back but its result."""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .._native import call

_LIMIT_SECONDS = 120
# A child that neither runs nor waits for a core for this long has met a lock of another thread.
_STALL_SECONDS = 3.0


class Lost(Exception):
    """The child gave no result. The message says what became of it."""


class Child:
    def __init__(self, function: Callable[[], Any]) -> None:
        """`function` returns something that JSON can hold."""
        self._text, self._parent = b"", os.getpid()
        self._progress: tuple[Any, float] = (None, 0.0)
        self._pid = 0
        self._pipe, theirs = os.pipe()
        try:
            with warnings.catch_warnings():
                # Python warns of other threads' locks, which _is_stalled deals with.
                warnings.simplefilter("ignore", DeprecationWarning)
                self._pid = os.fork()
            if self._pid == 0:
                _serve(function, self._parent, theirs)
        except OSError:
            os.close(self._pipe)
            raise
        finally:
            os.close(theirs)

    def result(self, seconds: float) -> Any:
        """None if it is not ready within that time."""
        deadline = time.monotonic() + seconds
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        while not self._text.endswith(b"\n"):
            left = deadline - time.monotonic()
            if poller.poll(1e3 * min(max(left, 0), 0.25)):
                if not (chunk := os.read(self._pipe, 1 << 16)):
                    raise Lost(self._ending())
                self._text += chunk
            elif self._is_stalled():
                self.stop()
                raise Lost("its trace stood still, probably at a lock that another thread holds")
            elif left <= 0:
                return None
        self.stop()
        return json.loads(self._text)

    def stop(self) -> None:
        if self._pid and os.getpid() == self._parent:
            pid, self._pid = self._pid, 0
            os.close(self._pipe)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            # Freeing a large process takes a while.
            with suppress(RuntimeError):
                threading.Thread(target=_reap, args=(pid,), daemon=True).start()

    __del__ = stop

    def _is_stalled(self) -> bool:
        try:
            fields = Path(f"/proc/{self._pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return False
        state, ticks = fields[0], fields[11:13]
        if state != "S" or ticks != self._progress[0]:
            self._progress = (ticks, time.monotonic())
        return time.monotonic() - self._progress[1] > _STALL_SECONDS

    def _ending(self) -> str:
        pid, self._pid = self._pid, 0
        os.close(self._pipe)
        code = _reap(pid)
        if code == -signal.SIGALRM:
            return f"its trace took more than {_LIMIT_SECONDS} s"
        return f"its trace ended with {signal.strsignal(-code) if code < 0 else f'status {code}'}"


def _reap(pid: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # The trainer ignores SIGCHLD, or reaps all its children.
        return 1


def _serve(function: Callable[[], Any], parent: int, pipe: int) -> None:
    """Never returns, so that none of the trainer's clean-up runs twice."""
    try:
        gc.disable()
        torch.set_num_threads(1)
        # The search for this folder writes a file, and importing PyTorch's compiler asks for it.
        tempfile.tempdir = tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"
        with torch._C._DisableTorchDispatch():
            call("isolate", parent, pipe, _LIMIT_SECONDS)
        with open(pipe, "w") as file:
            file.write(json.dumps(function()) + "\n")
    finally:
        os._exit(1)
