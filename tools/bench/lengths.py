"""Four steps of new lengths against four of one length: 2 ranks, blocks compiled one by one.

Every run has one core and an empty compile cache for each rank. The warm run meets other lengths
than the cold run that filled its preshape cache.
"""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import preshape
import torch
import torch.distributed as dist
from first_step import COMPILED, Blocks
from ranks import keep_to_one_core, on_ranks, ratios, spread
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

ONE, EARLIER, NEW = (128,) * 4, (120, 144, 96, 152), (136, 104, 160, 112)


def train(
    lengths: tuple[int, ...], cache: str, report: str, options: dict[str, Any]
) -> list[float]:
    keep_to_one_core()
    preshape.enable(cache_dir=cache, report=report, **options)
    rank, module = dist.get_rank(), Blocks(COMPILED)
    for block in module.layers:
        block.compile()
    stage = PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    seconds = []
    for length in lengths:
        batch = torch.randn(2 * COMPILED.rows, length, COMPILED.width)
        dist.barrier()
        began = time.perf_counter()
        schedule.step(*[batch][rank:], target=batch)
        seconds.append(time.perf_counter() - began)
    return seconds


def run(name: str, lengths: tuple[int, ...], cache: str, **options: str) -> float:
    """If stages compiled in turn, a step would take twice its longest priming, or have none."""
    with tempfile.TemporaryDirectory() as report:
        steps = list(map(max, *on_ranks(2, partial(train, lengths, cache, report, options))))
        ranks = [file.read_text().splitlines() for file in sorted(Path(report).iterdir())]
    for seconds, *lines in zip(steps, *ranks, strict=True):
        records = [json.loads(line) for line in lines]
        if any(compiles := [record["compiles"] for record in records]):
            primed = [
                round(sum(s["seconds"] for s in record["spans"] if s["phase"] == "prime"), 1)
                for record in records
            ]
            print(
                f"{name:18} step {records[0]['step']}: {seconds:.1f} s; "
                f"on each rank, compiles {compiles} and seconds of priming {primed}",
                flush=True,
            )
    return sum(steps)


def second_length(runs: int) -> None:
    settings = {"default": {}, "prime": {"prime": "1"}, "varying_dims": {"varying_dims": "1"}}
    seconds: dict[str, list[float]] = {name: [] for name in settings}
    for _ in range(runs):
        for name, options in settings.items():
            with tempfile.TemporaryDirectory() as cache:
                seconds[name].append(run(name, EARLIER[:2], cache, **options))
    for name, found in seconds.items():
        print(
            f"{name:13} two steps {spread(found)} s; / default {ratios(found, seconds['default'])}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--second", action="store_true", help="time a second length, cold")
    args = parser.parse_args()
    if args.second:
        return second_length(args.runs)
    runs = args.runs
    one: list[float] = []
    new: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        run("cold, one length", ONE, f"{folder}/one")
        run("cold, new lengths", EARLIER, f"{folder}/new")
        pair = [("one length", ONE, "one", one), ("new lengths", NEW, "new", new)]
        for index in range(runs):
            for name, lengths, cache, found in pair[:: 1 if index % 2 else -1]:
                copy = shutil.copytree(f"{folder}/{cache}", f"{folder}/{cache}{index}")
                found.append(run(f"warm, {name}", lengths, copy))
    print(f"four steps, s: one length {spread(one)}; new lengths {spread(new)}; {ratios(new, one)}")


if __name__ == "__main__":
    main()
