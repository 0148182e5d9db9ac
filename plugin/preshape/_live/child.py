"""Runs a function in a forked child, from which nothing comes back but its result."""

from __future__ import annotations

import _imp
import _thread
import ctypes
import gc
import json
import os
import signal
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .._native import library_path

_LIMIT_SECONDS = 120
# A child that neither runs nor waits for a core for this long has met a lock of another thread.
_STALL_SECONDS = 3.0
# Linux's __WCLONE, as a C int. A wait without it does not see the child.
_WCLONE = -(1 << 31)
# The child writes this just before it calls the function.
_STARTED = b"\t"
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)


class Lost(Exception):
    """The child gave no result. It is `external` unless the function itself was the cause."""

    def __init__(self, message: str, external: bool) -> None:
        super().__init__(f"its trace {message}")
        self.external = external


class Child:
    """The child ends when this object does, or the thread that made it."""

    def __init__(self, function: Callable[[], Any], background: bool = False) -> None:
        """`function` returns something that JSON can hold.

        In the `background`, the child runs only on a core that nothing else wants.
        """
        self._text = b""
        self._progress: tuple[Any, float] = (None, 0.0)
        fork = ctypes.PyDLL(str(library_path())).preshape_fork
        self._pipe, theirs = os.pipe()
        parent = os.getpid()
        _imp.acquire_lock()  # PyOS_AfterFork_Child expects that, and releases it in the child.
        try:
            after_fork = ctypes.pythonapi.PyOS_AfterFork_Child
            self._pid = fork(theirs, _LIMIT_SECONDS, bool(background), after_fork)
            if self._pid == 0:
                _serve(function, theirs)
        finally:
            if os.getpid() != parent:
                os._exit(1)  # None of the trainer's clean-up may run twice.
            _imp.release_lock()
            os.close(theirs)
        if self._pid < 0:
            os.close(self._pipe)
            raise OSError(-self._pid, os.strerror(-self._pid))
        os.set_blocking(self._pipe, False)
        self.stop = weakref.finalize(self, _stop, self._pid, self._pipe)
        self.stop.atexit = False
        self._lost = ("was stopped", True)

    def result(self, seconds: float) -> Any:
        """None if it is not ready within that time."""
        deadline = time.monotonic() + seconds
        while self.stop.alive:
            try:
                ending = _ending(self._pid)
            except ChildProcessError:  # This process is a copy of the one that made the child.
                break
            with suppress(BlockingIOError):
                while chunk := os.read(self._pipe, 1 << 16):
                    self._text += chunk
            if self._text.endswith(b"\n"):
                self.stop()
            elif lost := self._loss(ending):
                self._lost = lost
                self.stop()
            elif (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, 0.005))
            else:
                return None
        if not self._text.endswith(b"\n"):
            raise Lost(*self._lost)
        return json.loads(self._text)

    def _loss(self, ending: os.waitid_result | None) -> tuple[str, bool] | None:
        """The arguments for Lost, if the child will give no result."""
        state, ticks = "", 0
        with suppress(OSError):
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
            state, ticks = fields[0].decode(), int(fields[11]) + int(fields[12])
        if ending is None:
            if state != "S" or (ticks, len(self._text)) != self._progress[0]:
                self._progress = ((ticks, len(self._text)), time.monotonic())
            if time.monotonic() - self._progress[1] > _STALL_SECONDS:
                return "made no progress, probably waiting for another thread's lock", True
            return None
        code, exited = ending.si_status, ending.si_code == os.CLD_EXITED
        how = f"status {code}" if exited else signal.strsignal(code)
        if not self._text.startswith(_STARTED):
            return f"could not start: {self._text.decode(errors='replace') or how}", True
        if not exited and code == signal.SIGALRM:
            starved = ticks < os.sysconf("SC_CLK_TCK") * _LIMIT_SECONDS / 2
            return f"took more than {_LIMIT_SECONDS} s", starved
        return f"ended with {how}", not exited and code not in _FAULTS


def _ending(pid: int) -> os.waitid_result | None:
    """None while the child runs. It stays unreaped, so no other process can get its pid."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WCLONE)


def _stop(pid: int, pipe: int) -> None:
    with suppress(ChildProcessError, RuntimeError):
        _ending(pid)  # It raises in a forked copy of the trainer.
        os.close(pipe)
        os.kill(pid, signal.SIGKILL)
        # Freeing a large process takes a while. Thread.start() would wait for the thread to run.
        _thread.start_new_thread(os.waitpid, (pid, _WCLONE))


def _serve(function: Callable[[], Any], pipe: int) -> None:
    gc.disable()
    _leave_thread_pools_and_devices()
    # The search for this folder writes a file, and importing PyTorch's compiler asks for it.
    tempfile.tempdir = tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"
    os.write(pipe, _STARTED)
    with open(pipe, "w") as file:
        file.write(json.dumps(function()) + "\n")


def _leave_thread_pools_and_devices() -> None:
    """Does the work of the native at-fork handlers, none of which has run."""

    def call(module: str, name: str, *arguments: int) -> None:
        with suppress(KeyError, AttributeError):  # The library is not loaded, or is another build.
            getattr(ctypes.CDLL(sys.modules[module].__file__), name)(*arguments)

    # torch.set_num_threads would wait for the threads of a pool, which the child does not have.
    torch.get_num_threads()  # A thread's first call sets its counts.
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        call("torch._C", name, 1)
    for name in ("scipy_openblas_{}64_", "openblas_{}64_", "openblas_{}"):
        call("numpy.linalg._umath_linalg", name.format("set_num_threads"), 1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # These two functions of torch::utils make PyTorch refuse a device, as after fork().
    for name in ("22set_device_in_bad_fork", "24set_requires_device_init"):
        for device in (1, 12, 19):  # CUDA, XPU and MTIA, in c10::DeviceType.
            call("torch._C", f"_ZN5torch5utils{name}EN3c1010DeviceTypeEb", device, True)
