"""Steady steps against stock PyTorch, in paired runs with no barrier between steps.

sleeping   4 ranks, whose compute is SIMULATED by sleeps of uneven length: the time of a step
tiny       stages that compute next to nothing: the CPU time of a step, over all threads
depth      the same for the middle ranks of 4 and of 64
"""

from __future__ import annotations

import argparse
import ctypes
import random
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import preshape
import torch
import torch.distributed as dist
from ranks import on_ranks, ratios, spread
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

WIDTH = 16


@dataclass(frozen=True)
class Job:
    schedule: str = "1F1B"
    ranks: int = 4
    microbatches: int = 8
    steps: int = 8
    # The mean time of a forward, and of a backward, through the whole model.
    sleep: float = 0.08
    training: bool = True
    untraceable: bool = False
    drops_tokens: bool = False
    idle_modules: int = 0
    keyword: bool = False
    lengths: tuple[int, ...] = (32,)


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


class Stage(nn.Module):
    def __init__(self, job: Job, index: int, count: int) -> None:
        super().__init__()
        self.job, self.index, self.mean = job, index, job.sleep / count
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.idle = nn.ModuleList(nn.Identity() for _ in range(job.idle_modules))
        self.random = random.Random(index)

    def forward(self, x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        if self.job.untraceable:
            ctypes.c_void_p(x.data_ptr())
        x = self.linear(x).tanh()
        if self.job.drops_tokens and self.index == 0:
            x = x[:, x[0, :, 0] > x[0, :, 0].mean() - 0.1]
        if self.job.keyword:
            x = x * scale
        if self.mean:
            x = Pause.apply(x, *(self.mean * self.random.uniform(0.2, 1.8) for _ in range(2)))
        return x


def loss_of(output: torch.Tensor, _target: torch.Tensor) -> torch.Tensor:
    return output.square().mean()


def measure(job: Job, cache: str | None) -> tuple[float, float]:
    """This rank's seconds for a steady step: by the clock, and of CPU time."""
    if cache is not None:
        preshape.enable(cache_dir=cache)
    rank, single = dist.get_rank(), job.schedule in ("GPipe", "1F1B")
    count = job.ranks if single else 2 * job.ranks
    second = count - 1 - rank if job.schedule == "ZBVZeroBubble" else rank + job.ranks
    indices = [rank] if single else [rank, second]
    stages = [PipelineStage(Stage(job, i, count), i, count, torch.device("cpu")) for i in indices]
    schedule = get_schedule_class(job.schedule)(
        stages[0] if single else stages, job.microbatches, loss_fn=loss_of if job.training else None
    )
    torch.manual_seed(0)
    batches = [torch.randn(2 * job.microbatches, length, WIDTH) for length in job.lengths * 3]

    def run(steps: int) -> None:
        for step in range(steps):
            batch = batches[step % len(batches)]
            options = {"target": batch} if job.training else {}
            options |= {"scale": 1 + random.random()} if job.keyword else {}
            with torch.set_grad_enabled(job.training):
                schedule.step(*[batch][rank:], **options, return_outputs=False)

    run(max(5, len(job.lengths)))
    for stage in stages:
        stage.submod.random.seed(stage.stage_index)
    dist.barrier()
    began, used = time.perf_counter(), time.process_time()
    run(job.steps)
    dist.barrier()
    return (time.perf_counter() - began) / job.steps, (time.process_time() - used) / job.steps


def compare(name: str, job: Job, runs: int, figure: Any, peer: Job | None = None) -> None:
    stock: list[float] = []
    ours: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        for run in range(runs):
            pair = [(stock, peer or job, None), (ours, job, folder)]
            for found, each, cache in pair[:: 1 if run % 2 else -1]:
                found.append(1e3 * figure(on_ranks(job.ranks, partial(measure, each, cache))))
    print(f"{name:44} stock {spread(stock)} ms  preshape / stock {ratios(ours, stock)}", flush=True)


def clock(results: list[tuple[float, float]]) -> float:
    return max(seconds for seconds, _ in results)


def cpu(results: list[tuple[float, float]]) -> float:
    return sum(used for _, used in results) / len(results)


TINY = Job(ranks=2, sleep=0, steps=300)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["sleeping", "tiny", "depth"])
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    print(f"PyTorch {torch.__version__}; median (range) of {args.runs} paired runs")
    if args.benchmark == "sleeping":
        print("SIMULATED compute")
        for schedule in ("1F1B", "Interleaved1F1B", "ZBVZeroBubble"):
            job = Job(schedule, steps=4)
            compare(schedule, job, args.runs, clock)
            compare(f"{schedule}, untraceable", replace(job, untraceable=True), args.runs, clock)
            dropping = replace(job, drops_tokens=True)
            compare(f"{schedule}, sizes from values", dropping, args.runs, clock, job)
        inference = Job("GPipe", microbatches=1, steps=60, training=False)
        compare("inference, 1 microbatch", inference, args.runs, clock)
    elif args.benchmark == "tiny":
        compare("8 microbatches", TINY, args.runs, cpu)
        compare("25,000 modules", replace(TINY, idle_modules=25_000, steps=30), args.runs, cpu)
        compare("a float keyword that changes", replace(TINY, keyword=True), args.runs, cpu)
    else:
        for ranks in (4, 64):
            job = replace(TINY, schedule="GPipe", ranks=ranks, steps=20)
            compare(f"{ranks} stages", job, args.runs, lambda results: cpu(results[1:-1]))


if __name__ == "__main__":
    main()
