"""Megatron-core's real schedules with preshape and without: paired runs on Gloo, with CPU SHIMS.

sleeping   4 ranks, whose compute is SIMULATED by sleeps that follow the length: a steady step
tiny       stages that compute next to nothing: the CPU time of a step, over all threads
first      4 ranks with a SIMULATED 1 s in each first forward and backward: the first step

Run it from the project's root, as `python -m tools.bench.megatron_core`. It needs megatron-core.
"""

from __future__ import annotations

import argparse
import gc
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import preshape
import torch
import torch.distributed as dist

from tests.megatron_core import shims
from tests.megatron_core.toy import WIDTH, Toy
from tools.bench.ranks import on_ranks, ratios, spread

RANKS, MICROBATCHES, LENGTH = 4, 16, 64
SCHEDULES = ("1F1B", "interleaved with overlap", "interleaved")
# A forward at the mean length, through all of a rank's stages. A backward takes twice as long.
FORWARD_SECONDS = 0.01


class Pause(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, forward: float, backward: float) -> torch.Tensor:
        ctx.seconds = backward
        time.sleep(forward)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        time.sleep(ctx.seconds)
        return gradient, None, None


def batches(seed: int, count: int) -> list[list[torch.Tensor]]:
    """Each length is up to 75% above or below the mean."""
    draw = partial(random.Random(seed).randint, LENGTH // 4, LENGTH * 7 // 4)
    return [[torch.randn(draw(), 1, WIDTH) for _ in range(MICROBATCHES)] for _ in range(count)]


def timed(toy: Toy, steps: list[list[torch.Tensor]]) -> tuple[float, float]:
    """This rank's seconds for a step: by the clock, and of CPU time."""
    dist.barrier()
    began, used = time.perf_counter(), time.process_time()
    for step in steps:
        toy.step(step)
    dist.barrier()
    return (time.perf_counter() - began) / len(steps), (time.process_time() - used) / len(steps)


def steady(schedule: str, sleeps: bool, seed: int) -> tuple[float, float]:
    seconds = 0.0

    def change(_index: int, x: torch.Tensor) -> torch.Tensor:
        share = seconds * len(x) / LENGTH
        return Pause.apply(x, share, 2 * share) if seconds else x

    toy = Toy(schedule, change)
    timed(toy, batches(-1, 2))
    seconds = FORWARD_SECONDS / toy.chunks if sleeps else 0.0
    return timed(toy, batches(seed, 3 if sleeps else 30))


def first(slow: float, seed: int) -> tuple[float, float]:
    calls: list[None] = []

    def change(_index: int, x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return Pause.apply(x, slow, slow) if len(calls) == 1 else x

    return timed(Toy("1F1B", change), batches(seed, 1))


def on_rank(job: Callable[[], Any], options: dict[str, Any] | None) -> Any:
    shims.install()
    if options is not None:
        preshape.enable(**options)
    return job()


def compare(name: str, job: Callable[[int], Any], runs: int, cpu: bool, **options: Any) -> None:
    stock: list[float] = []
    ours: list[float] = []
    for run in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            pair = [(stock, None), (ours, options | {"cache_dir": folder})]
            for found, each in pair[:: 1 if run % 2 else -1]:
                results = on_ranks(RANKS, partial(on_rank, partial(job, run), each))
                clocks, used = zip(*results, strict=True)
                found.append(1e3 * (sum(used) / RANKS if cpu else max(clocks)))
    print(f"{name:26} stock {spread(stock)} ms  preshape / stock {ratios(ours, stock)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="+", choices=["sleeping", "tiny", "first"])
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    # As under PRESHAPE=1, preshape is loaded while Megatron is imported.
    preshape.enable()
    shims.import_megatron()
    preshape.disable()
    from megatron.core import __version__

    gc.freeze()
    print(f"megatron-core {__version__}, PyTorch {torch.__version__}; {args.runs} paired runs")
    for benchmark in args.benchmarks:
        print(f"{benchmark}: median (range){'' if benchmark == 'tiny' else '; SIMULATED compute'}")
        for schedule in SCHEDULES if benchmark != "first" else ():
            job = partial(steady, schedule, benchmark == "sleeping")
            compare(schedule, job, args.runs, cpu=benchmark == "tiny")
        if benchmark == "first":
            compare("primed", partial(first, 1.0), args.runs, cpu=False, prime=1)
            compare("cold, with no slow call", partial(first, 0.0), args.runs, cpu=False)


if __name__ == "__main__":
    main()
