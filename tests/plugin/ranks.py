"""Runs a function on real processes that form a process group on loopback."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests import stand_in

# Forking from a server that has imported PyTorch makes a rank cost milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.plugin.preload"])


@dataclass
class Outcome:
    value: object = None
    error: str = ""
    log: str = ""


def _rank(function, args, rank, count, port, environment, timeout, backend, log, pipe):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", RANK=str(rank))
    if backend == "nccl" and torch.cuda.device_count() < count:
        # NCCL lets ranks share a GPU if it takes them for different hosts. It reads this only once.
        os.environ.update(NCCL_HOSTID=f"preshape-{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        if backend == stand_in.NAME:
            stand_in.install()
        if backend:
            store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60))
            store.set(f"ready{rank}", "")
            store.wait([f"ready{other}" for other in range(count)])
            dist.init_process_group(
                backend,
                store=store,
                rank=rank,
                world_size=count,
                timeout=timedelta(seconds=timeout),
            )
        value = function(*args)
        if recorder := sys.modules.get("preshape._core.recorder"):
            recorder.flush()  # As at exit, which a rank here never reaches.
        pipe.send(Outcome(value=value))
    except BaseException as error:
        traceback.print_exc()
        pipe.send(Outcome(error="".join(traceback.format_exception_only(error))))
        os._exit(1)
    pipe.recv()  # Keeps this rank's sockets open for its peers.


def _start_server():
    """The server finds its preload only from the project's root, and is silent if it does not."""
    folder = os.getcwd()
    os.chdir(Path(__file__).parents[2])
    forkserver.ensure_running()
    os.chdir(folder)


def launch(count, function, *args, timeout=60, backend="gloo", stalled=(), **variables):
    """Returns each rank's Outcome. The ranks in `stalled` are not waited for."""
    _start_server()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        for rank in range(count):
            ours, theirs = CONTEXT.Pipe()
            settings = (rank, count, store.port, environment, timeout, backend, f"{folder}/{rank}")
            processes.append(
                CONTEXT.Process(target=_rank, args=(function, args, *settings, theirs))
            )
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        outcomes = [Outcome(error="no answer") for _ in pipes]
        pending = [pipe for rank, pipe in enumerate(pipes) if rank not in stalled]
        deadline = time.monotonic() + 400
        try:
            while pending and (ready := wait(pending, deadline - time.monotonic())):
                for pipe in ready:
                    pending.remove(pipe)
                    try:
                        outcomes[pipes.index(pipe)] = pipe.recv()
                    except EOFError:
                        outcomes[pipes.index(pipe)] = Outcome(error="died")
        finally:
            for process in processes:
                process.kill()
                process.join()
        assert not pending, "a rank hung"
        for rank, outcome in enumerate(outcomes):
            outcome.log = Path(folder, str(rank)).read_text()
    return outcomes


def run(count, function, *args, **options):
    """The same, for ranks that must all succeed."""
    outcomes = launch(count, function, *args, **options)
    failures = [f"rank {i}: {o.error}{o.log}" for i, o in enumerate(outcomes) if o.error]
    assert not failures, "\n".join(failures)
    return outcomes


def values(outcomes):
    return [outcome.value for outcome in outcomes]


def logs(outcomes):
    return "".join(outcome.log for outcome in outcomes)
