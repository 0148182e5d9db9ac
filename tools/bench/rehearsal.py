"""The first step after `preshape warm`. Each run has one core and empty caches for each rank.

first      2 ranks: stock, after a rehearsal, and a second launch
bundle     the same from a bundle alone, in other folders, with lengths that change
depth      the rehearsal of 16 stages of identical blocks, against the compile time of one
trainer    one rank of the job
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from ranks import keep_to_one_core, ratios, spread
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

WIDTH, ROWS = 256, 2
ONE, CHANGING = [128] * 4, [128, 104, 160, 112]


def train(lengths: list[int]) -> None:
    """Rank 0 prints each step's time. OWN_CACHES gives each rank a compile cache of its own."""
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if folder := os.environ.get("OWN_CACHES"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled{rank}"
        keep_to_one_core()
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True) for _ in "ab"]
    for block in blocks:
        block.compile()
    stage = PipelineStage(nn.Sequential(*blocks), rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, ranks, loss_fn=nn.functional.mse_loss)
    seconds = []
    for length in lengths:
        batch = torch.randn(ranks * ROWS, length, WIDTH)
        dist.barrier()
        began = time.perf_counter()
        schedule.step(*[batch][rank:], target=batch)
        dist.barrier()
        seconds.append(time.perf_counter() - began)
    misses = torch.tensor(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"])
    dist.all_reduce(misses)
    if rank == 0:
        print(json.dumps({"seconds": seconds, "misses": misses.item()}))


def on_host(folder: Path, command: list[Any], own_caches: bool, **variables: str) -> Any:
    """`folder` stands for a host: all caches and temporary files are in it."""
    folder.mkdir(exist_ok=True)
    variables |= {"TMPDIR": str(folder), "PRESHAPE_CACHE_DIR": f"{folder}/preshape"}
    variables |= {"OWN_CACHES": str(folder) if own_caches else "", "PRESHAPE_LOG": "warning"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    inherited = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"}
    return json.loads(subprocess.check_output(list(map(str, command)), env=inherited | variables))


def trainer(lengths: list[int]) -> list[Any]:
    return [__file__, "trainer", "--lengths", *lengths]


def launch(folder: Path, lengths: list[int], **variables: str) -> Any:
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    return on_host(
        folder, [sys.executable, *torchrun.split(), *trainer(lengths)], True, **variables
    )


def rehearse(folder: Path, ranks: int, *options: Any, own_caches: bool = True) -> Any:
    warm = [Path(sys.executable).with_name("preshape"), "warm", "--json", "--world-size", ranks]
    return on_host(folder, [*warm, *options, "--", sys.executable, *trainer(ONE)], own_caches)


def first_steps(folder: Path, bundled: bool) -> dict[str, float]:
    """Stock PyTorch runs only the first step, since it cannot change the length."""
    stock = launch(folder / "stock", ONE[:1], PRESHAPE="0")
    options = ["--lengths", "96:192", "--output", folder / "job.zip"] if bundled else []
    rehearsal = rehearse(folder / "rehearsal", 2, *options)
    host = folder / ("job" if bundled else "rehearsal")
    variables = {"PRESHAPE": "1", "PRESHAPE_BUNDLE": str(folder / "job.zip") if bundled else ""}
    first = launch(host, CHANGING if bundled else ONE, **variables)
    second = launch(host, CHANGING if bundled else ONE, **variables)
    if first["misses"]:
        raise SystemExit(f"the rehearsed job missed the compile cache {first['misses']} times")
    return {
        "stock": stock["seconds"][0],
        "rehearsed": first["seconds"][0],
        "second launch": second["seconds"][0],
        "slowest later step": max(first["seconds"][1:]),
        "the rehearsal": rehearsal["seconds"],
    }


def depth(folder: Path, jobs: int) -> dict[str, float]:
    summary = rehearse(folder, 16, "--jobs", jobs, own_caches=False)
    first, *others = [stage["compile_seconds"] for stage in summary["stages"]]
    return {
        "the rehearsal": summary["seconds"],
        "compiling stage 0": first,
        "and the others": sum(others),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["first", "bundle", "depth", "trainer"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="for depth")
    parser.add_argument("--lengths", type=int, nargs="+", default=ONE, help="for trainer")
    args = parser.parse_args()
    if args.benchmark == "trainer":
        return train(args.lengths)
    found: dict[str, list[float]] = defaultdict(list)
    for _ in range(args.runs):
        with tempfile.TemporaryDirectory() as name:
            folder, bundled = Path(name), args.benchmark == "bundle"
            run = (
                depth(folder, args.jobs)
                if args.benchmark == "depth"
                else first_steps(folder, bundled)
            )
        for what, seconds in run.items():
            found[what].append(seconds)
    for what, values in found.items():
        print(f"{what:20}{spread(values)} s")
    pairs = [("stock", "rehearsed"), ("rehearsed", "second launch")]
    for above, below in [("the rehearsal", "compiling stage 0")] if "stock" not in found else pairs:
        print(f"{above} / {below}: {ratios(found[above], found[below])}")


if __name__ == "__main__":
    main()
