"""Time to the end of step 1, for stock PyTorch and for preshape, in interleaved runs.

eager      2 ranks, against the probe and against shapes supplied by hand
compiled   2 ranks, torch.compile with one core for each rank and empty compile caches
untraceable  the same, on a cold cache, with a first stage that cannot be traced
example    examples/hand_split.py with padded batches, on a cold cache
depth      2 to 16 ranks, with simulated delays in each stage's trace and first forward
trainer    one run of the compiled job, as the environment says, for `preshape time`
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import preshape
import torch
import torch.distributed as dist
from ranks import keep_to_one_core, on_ranks, ratios, spread
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe


@dataclass(frozen=True)
class Setup:
    ranks: int = 2
    rows: int = 8
    length: int = 256
    width: int = 512
    steps: int = 4
    compiled: bool = False
    delay: float = 0.0
    trace_delay: float = 0.0
    held_gib: int = 0
    shared_compile_cache: bool = False
    untraceable: bool = False


COMPILED = Setup(rows=4, compiled=True)


@cache
def start_up(seconds: float) -> None:
    """Stands in for compilation or autotuning: it happens once in a process."""
    time.sleep(seconds)


class Blocks(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.delay, self.trace_delay = setup.delay, setup.trace_delay
        block = partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True)
        self.layers = nn.Sequential(*(block(setup.width, 8, 4 * setup.width) for _ in range(2)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.delay:
            start_up(self.delay if type(x) is torch.Tensor else self.trace_delay)
        return self.layers(x)


class Untraceable(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x if x.isfinite().all() else x.nan_to_num())


def prime_by_hand(module: nn.Module, shape: tuple[int, ...], rank: int) -> None:
    """As NeMo Automodel does: every rank runs its stage once, on a shape that a formula gives."""
    module(torch.randn(shape, requires_grad=rank > 0)).square().mean().backward()
    module.zero_grad()


def train(setup: Setup, variant: str, folder: str) -> dict[str, Any]:
    rank = dist.get_rank()
    torch.manual_seed(rank)
    if setup.compiled:
        keep_to_one_core()
    if setup.shared_compile_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled-{variant.replace(' ', '-')}"
    _held = torch.ones(setup.held_gib << 30, dtype=torch.uint8)
    module = torch.compile(Blocks(setup)) if setup.compiled else Blocks(setup)
    if setup.untraceable and rank == 0:
        module = Untraceable(module)
    shape = (setup.rows, setup.length, setup.width)
    given = {}
    if variant == "by hand":
        given = {
            "input_args": torch.empty(shape, requires_grad=rank > 0),
            "output_args": torch.empty(shape, requires_grad=True),
        }
    if variant in ("cold", "warm"):
        prime = 1 if setup.delay else "auto"
        preshape.enable(cache_dir=folder, report=f"{folder}/{variant}", prime=prime)
    stage = PipelineStage(module, rank, setup.ranks, torch.device("cpu"), **given)
    kind = Schedule1F1B if setup.ranks == 2 else ScheduleGPipe
    schedule = kind(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    inputs, target = torch.randn(2, 2 * setup.rows, *shape[1:])
    seconds, history = [], []
    for step in range(setup.steps):
        losses: list[torch.Tensor] = []
        dist.barrier()
        began = time.perf_counter()
        if step == 0 and variant == "by hand" and setup.compiled:
            prime_by_hand(module, shape, rank)
        schedule.step(*([] if rank else [inputs]), target=target, losses=losses)
        seconds.append(time.perf_counter() - began)
        optimizer.step()
        optimizer.zero_grad()
        history += [loss.item() for loss in losses]
    return {"seconds": seconds, "losses": history}


def own_share(folder: Path) -> float:
    """The largest share of a steady step that any rank spent in preshape's own code."""
    shares = []
    for file in folder.iterdir():
        first, *steady = map(json.loads, file.read_text().splitlines())
        if first["cache"] != "hit":
            raise SystemExit("the warm run missed the cache")
        shares.append(statistics.median(r["own_seconds"] / r["seconds"] for r in steady))
    return max(shares)


def measure(setup: Setup, variants: list[str], runs: int) -> dict[str, list[float]]:
    found: dict[str, list[float]] = defaultdict(list)
    for run in range(runs):
        losses = []
        # Cold must come before warm; the peers take turns to go first.
        cold = variants.index("cold")
        order = variants if run % 2 else [*variants[cold:], *variants[:cold]]
        with tempfile.TemporaryDirectory() as folder:
            for variant in order:
                results = on_ranks(setup.ranks, partial(train, setup, variant, folder))
                steps = [max(times) for times in zip(*(r["seconds"] for r in results), strict=True)]
                found[variant].append(steps[0])
                found[f"{variant}, steady"].append(statistics.median(steps[1:]))
                losses.append(results[-1]["losses"])
            if "warm" in variants:
                found["own"].append(100 * own_share(Path(folder, "warm")))
        if any(other != losses[0] for other in losses):
            raise SystemExit(f"the losses differ between {order}: {losses}")
    return found


def example_step(enabled: bool, folder: str) -> float:
    """The example's first call of its schedule."""
    sys.path.append(str(Path(__file__).parents[2]))
    from examples import hand_split

    if enabled:
        preshape.enable(cache_dir=folder)
    step, seconds = Schedule1F1B.step, []

    @wraps(step)
    def timed(*args: Any, **kwargs: Any) -> None:
        dist.barrier()
        began = time.perf_counter()
        step(*args, **kwargs)
        seconds.append(time.perf_counter() - began)

    Schedule1F1B.step = timed
    options = hand_split.parser().parse_args(["--pad", "--max-length", "64", "--steps", "1"])
    list(hand_split.train(options, torch.device("cpu")))
    return seconds[0]


def measure_example(runs: int) -> dict[str, list[float]]:
    found: dict[str, list[float]] = defaultdict(list)
    for run in range(runs):
        for variant in ("stock", "cold")[:: 1 if run % 2 else -1]:
            with tempfile.TemporaryDirectory() as folder:
                job = partial(example_step, variant == "cold", folder)
                found[variant].append(max(on_ranks(2, job, "spawn")))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "benchmark", choices=["eager", "compiled", "untraceable", "example", "depth", "trainer"]
    )
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--hold", type=int, default=0, help="GiB that each rank has written to")
    parser.add_argument("--shared-compile-cache", action="store_true", help="one for both ranks")
    args = parser.parse_args()
    if args.benchmark == "trainer":
        on_ranks(2, partial(train, replace(COMPILED, steps=2), "environment", ""))
        return
    print(f"PyTorch {torch.__version__}; seconds, median (range) of {args.runs} runs")
    variants = ["stock", "cold", "warm"]
    if args.benchmark in ("untraceable", "example"):
        if args.benchmark == "example":
            found = measure_example(args.runs)
        else:
            found = measure(replace(COMPILED, untraceable=True, steps=2), variants[:2], args.runs)
        print(*(f"{v} {spread(found[v])}" for v in variants[:2]))
        print("cold / stock:", ratios(found["cold"], found["stock"]))
        return
    if args.benchmark == "depth":
        setup = Setup(rows=2, length=8, width=16, steps=2, delay=1.0, trace_delay=0.5)
        print(f"SIMULATED: {setup.delay} s in a first forward, {setup.trace_delay} s in a trace")
        cold = {}
        for ranks in (2, 16):
            found = measure(replace(setup, ranks=ranks), variants, args.runs)
            print(f"{ranks:2} ranks:", *(f"{v} {spread(found[v])}" for v in variants), flush=True)
            cold[ranks] = found["cold"]
        print("cold, 16 / 2:", ratios(cold[16], cold[2]))
        return
    variants.insert(0, "by hand")
    setup = COMPILED if args.benchmark == "compiled" else Setup()
    setup = replace(setup, held_gib=args.hold, shared_compile_cache=args.shared_compile_cache)
    found = measure(setup, variants, args.runs)
    for variant in variants:
        print(
            f"{variant:8} first {spread(found[variant])}  "
            f"steady {spread(found[f'{variant}, steady'])}"
            f"  stock / this {ratios(found['stock'], found[variant])}"
        )
    print("warm / by hand:", ratios(found["warm"], found["by hand"]))
    print("warm first / its steady step:", ratios(found["warm"], found["warm, steady"]))
    print("preshape's own work, % of a steady step:", spread(found["own"]))
    print("The losses were identical in every variant.")


if __name__ == "__main__":
    main()
