"""Runs one timed job on fresh Gloo ranks, started from a process that has run no model."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def _rank(job: Callable[[], Any], rank: int, count: int, folder: str) -> Any:
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        TORCHINDUCTOR_CACHE_DIR=f"{folder}/compiled{rank}",
        PRESHAPE_LOG="warning",
    )
    torch.set_num_threads(1)
    rendezvous = dist.FileStore(f"{folder}/rendezvous")
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        rendezvous.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(rendezvous.get("port")))
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=count, timeout=timedelta(minutes=10)
    )
    result = job()
    dist.barrier()
    return result


def on_ranks(count: int, job: Callable[[], Any], method: str = "fork") -> list[Any]:
    """Each rank has an empty compile cache of its own."""
    context = multiprocessing.get_context(method)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, context) as pool:
        results = [pool.submit(_rank, job, rank, count, folder) for rank in range(count)]
        return [result.result() for result in results]


def keep_to_one_core() -> None:
    """On a cluster, a rank that compiles cannot borrow the cores of ranks that wait for it."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[dist.get_rank() % len(cores)]})
    torch._inductor.config.compile_threads = 1


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f}-{max(values):.3f})"


def ratios(above: Sequence[float], below: Sequence[float]) -> str:
    return spread([a / b for a, b in zip(above, below, strict=True)])
