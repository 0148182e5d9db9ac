"""Traces and control links live beside the trainer's own threads, signals and Store."""

import ctypes
import errno
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from preshape._core import tracer
from preshape._core.links import Links
from preshape._live import child
from preshape._live.child import Child

from tests.plugin.ranks import run


def alone(function, *args, **variables):
    return run(1, function, *args, backend=None, **variables)[0].value


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def forever():
    while True:
        pass


def started(function, **options):
    """A child that has reached its function."""
    made = Child(function, **options)
    until(lambda: made.result(0) or made._text)
    return made


def with_fork_handlers():
    calls = []
    native = ctypes.CFUNCTYPE(None)(partial(calls.append, "native"))
    assert ctypes.CDLL(None)["__register_atfork"](native, native, None, None) == 0
    python = partial(calls.append, "python")
    os.register_at_fork(before=python, after_in_parent=python)
    assert Child(lambda: 7).result(60) == 7
    ours = list(calls)
    if os.fork() == 0:
        os._exit(0)
    return ours, calls


def test_starting_a_trace_runs_no_fork_handler_in_the_trainer():
    assert alone(with_fork_handlers) == ([], ["python", "native", "native", "python"])


def with_thread_pools():
    def multiply():
        square = torch.ones(300, 300)
        return [(square @ square).sin().numel(), (np.ones((300, 300)) @ np.ones((300, 300))).size]

    blas = ctypes.CDLL(np.linalg._umath_linalg.__file__)
    blas.scipy_openblas_set_num_threads64_(2)
    torch.set_num_threads(2)
    expected = multiply()
    assert Child(multiply).result(60) == expected == multiply()
    return torch.get_num_threads(), blas.scipy_openblas_get_num_threads64_()


def test_a_trace_does_without_the_thread_pools_that_the_trainer_keeps():
    assert alone(with_thread_pools) == (2, 2)


def asks_for_cuda():
    # A rank of these tests is itself forked, so its own flag has to be cleared.
    library = ctypes.CDLL(torch._C.__file__)
    library._ZN5torch5utils22set_device_in_bad_forkEN3c1010DeviceTypeEb(1, False)
    return Child(lambda: [torch.cuda._is_in_bad_fork()]).result(60), torch.cuda._is_in_bad_fork()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a PyTorch built for CUDA")
def test_pytorch_knows_that_a_trace_may_not_use_cuda():
    assert alone(asks_for_cuda) == ([True], False)


def with_a_reaper(ignores):
    heard = []
    signal.signal(signal.SIGCHLD, signal.SIG_IGN if ignores else lambda *_: heard.append(1))
    crashed, dropped = Child(partial(ctypes.string_at, 0)), started(forever)
    folders = [Path(f"/proc/{each._pid}") for each in (crashed, dropped)]
    until(lambda: "zombie" in (folders[0] / "status").read_text())
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
    with pytest.raises(child.Lost, match="Segmentation fault"):
        crashed.result(60)
    del dropped
    until(lambda: not any(folder.exists() for folder in folders))
    return heard


@pytest.mark.parametrize("ignores", [False, True])
def test_a_reaper_sees_no_trace_and_none_is_left_behind(ignores):
    assert alone(with_a_reaper, ignores) == []


def with_signals(path):
    def slow():
        while not path.exists():
            time.sleep(0.01)
        return "done"

    os.setpgrp()
    heard, numbers = [], [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGALRM]
    for number in numbers:
        signal.signal(number, lambda number, _: heard.append(number))
    made = started(slow)
    for number in numbers:
        os.killpg(0, number)
    os.kill(made._pid, signal.SIGUSR1)  # Slurm signals every process of a job.
    until(lambda: len(heard) == len(numbers))
    path.touch()
    return made.result(60)


def test_a_trace_outlasts_the_signals_that_the_trainer_handles(tmp_path):
    assert alone(with_signals, tmp_path / "go") == "done"


def in_a_copy_of_the_trainer():
    made = started(forever)
    if (pid := os.fork()) == 0:
        made.stop()
        os._exit(0)
    os.waitpid(pid, 0)
    return made.result(0.1)


def test_a_data_loader_worker_does_not_end_the_trace_that_it_inherits():
    assert alone(in_a_copy_of_the_trainer) is None


def in_the_background():
    # The result is larger than a pipe.
    made = Child(lambda: [os.sched_getscheduler(0), "x" * 200_000], background=True)
    return until(partial(made.result, 0))[0], os.sched_getscheduler(0)


def test_a_background_trace_has_the_lowest_priority_and_can_be_polled():
    assert alone(in_the_background) == (os.SCHED_IDLE, os.SCHED_OTHER)


def fails(how):
    lock, made = threading.Lock(), tracer.Tracer()
    lock.acquire()
    child._STALL_SECONDS, child._LIMIT_SECONDS = (0.3, 60) if how == "lock" else (60, 1)
    work = {"lock": lock.acquire, "slow": signal.pause, "crash": os.abort}.get(how, forever)
    tracer.trace = mock.Mock()
    refusal = OSError(errno.EAGAIN, "refused")
    tracer.Child = mock.Mock(
        side_effect=refusal if how == "fork" else lambda *_, **__: started(work)
    )
    made.start(mock.MagicMock(device="cpu"), None, False)
    if how == "killed":
        os.kill(made._child._pid, signal.SIGKILL)
    return until(partial(made.collect, 0))


@pytest.mark.parametrize(
    ("how", "reason", "external"),
    [
        ("fork", "no process could be forked", True),
        ("killed", "ended with Killed", True),
        ("lock", "waiting for another thread's lock", True),
        ("slow", "took more than 1 s", True),
        ("crash", "ended with Aborted", False),
    ],
)
def test_a_failure_says_whether_it_came_from_outside_the_stage(how, reason, external):
    failure = alone(fails, how)
    assert reason in failure["failure"] and failure["external"] is external


class PythonStore(dist.Store):
    """It serves one call at a time, as a TCPStore does."""

    def __init__(self):
        super().__init__()
        self.inner, self.lock = dist.HashStore(), threading.Lock()

    def __getattribute__(self, name):
        if name not in ("set", "get", "add", "append", "check", "wait", "delete_key"):
            return super().__getattribute__(name)

        def locked(*args):
            with self.lock:
                return getattr(self.inner, name)(*args)

        return locked


def beside_a_late_rank(kind, folder, interface):
    """The late rank comes only after the trainer has used the Store that the other waits on."""
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=20))
    store = {
        "tcp": lambda: dist.PrefixStore("a", dist.PrefixStore("b", server)),
        "file": lambda: dist.FileStore(str(folder / "store")),
        "hash": dist.HashStore,
        "python": PythonStore,
    }[kind]()

    def join(rank):
        links = Links(store, [0, 1], rank, lambda: 20)
        return links, links.exchange(rank)

    def beat():
        for _ in range(20):
            store.add("heartbeat", 1)
            time.sleep(0.005)

    with ThreadPoolExecutor() as pool:
        early = pool.submit(join, 1)
        beat()
        ranks = [join(0), early.result()]
    beat()
    return [heard for _, heard in ranks], store.add("heartbeat", 0)


@pytest.mark.parametrize("interface", ["lo", "absent0"])
@pytest.mark.parametrize("kind", ["tcp", "file", "hash", "python"])
def test_the_links_never_block_the_trainers_store(kind, interface, tmp_path):
    assert alone(beside_a_late_rank, kind, tmp_path, interface) == ([[0, 1], [0, 1]], 40)
