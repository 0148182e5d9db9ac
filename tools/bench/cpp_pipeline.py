"""The C++ example with and without the flag, against PyTorch's Schedule1F1B on the same model."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import preshape
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from examples.cpp.export_gpt2 import export, small_gpt2

TOOLS = Path(sys.executable).parent
TRAIN = Path(__file__).parents[2] / "build" / "dev" / "bin" / "train"
TORCHRUN = [TOOLS / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
WIDTH, LAYERS, BATCH, LENGTH, MICROBATCHES, STEPS = 512, 4, 2, 256, 2, 7


class HandSplit(torch.nn.Module):
    """transformers' own modules. Unlike the exported graph, they use no attention mask."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        model = small_gpt2(WIDTH, LAYERS)
        body, half = model.transformer, LAYERS // 2
        self.first, self.tied = rank == 0, body.wte.weight
        self.ends = torch.nn.ModuleList([body.wte, body.wpe] if self.first else [body.ln_f])
        self.blocks = torch.nn.Sequential(*body.h[rank * half : (rank + 1) * half])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.first:
            return self.blocks(self.ends[0](x) + self.ends[1](torch.arange(x.shape[1])))
        return torch.nn.functional.linear(self.ends[0](self.blocks(x)), self.tied)


def python_rank(exported: list[Path], report: Path) -> None:
    """One rank of a peer: the stage that C++ replays, given its archive and plan, or HandSplit."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if exported:
        program, plan = torch.export.load(exported[0]), preshape.Plan.load(exported[1])
        part = preshape.stage_module(program, plan, rank)
    else:
        part = HandSplit(rank)

    def loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())

    schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), MICROBATCHES, loss)
    optimizer = torch.optim.SGD(part.parameters(), lr=1e-3)
    tokens = torch.arange(MICROBATCHES * BATCH * LENGTH).view(-1, LENGTH) * 7
    with (report / f"rank{rank}.jsonl").open("w") as file:
        for _ in range(STEPS):
            start = time.time()
            schedule.step(tokens % 97) if rank == 0 else schedule.step(target=(tokens + 7) % 97)
            if not exported:
                dist.all_reduce(part.tied.grad)
            print(json.dumps({"start": start, "seconds": time.time() - start}), file=file)
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()


def run(command: list[object], **variables: str) -> None:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True)
    if result.returncode:
        sys.exit(result.stderr.decode())


def step_times(report: Path) -> dict[str, float]:
    """As `preshape time` does: from the last rank's entry to the last rank's exit."""
    ranks = [map(json.loads, file.read_text().splitlines()) for file in report.iterdir()]
    times = [
        max(r["start"] + r["seconds"] for r in step) - max(r["start"] for r in step)
        for step in zip(*ranks, strict=True)
    ]
    return {"first": times[0], "steady": statistics.median(times[1:])}


def compare(folder: Path, runs: int) -> None:
    archive, plan = folder / "gpt2.pt2", folder / "plan.json"
    export(small_gpt2(WIDTH, LAYERS), archive)
    run(
        [TOOLS / "preshape", "plan", archive, "--split", f"transformer.h.{LAYERS // 2}", "-o", plan]
    )
    train = [*TORCHRUN, "--no-python", TRAIN, "--model", archive, "--plan", plan, "--steps", STEPS]
    train += ["--batch", BATCH, "--lengths", LENGTH, "--microbatches", MICROBATCHES]
    python = [*TORCHRUN, "-m", "tools.bench.cpp_pipeline", "--peer"]
    commands = {
        "C++, serial round": train,
        "C++, --preshape": [*train, "--preshape"],
        "Python, same graph": [*python, archive, plan],
        "Python, hand split": python,
    }
    results: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for index in range(runs):
        for name in list(commands)[:: 1 if index % 2 else -1]:
            report = tempfile.mkdtemp(dir=folder)
            run(commands[name], PRESHAPE="0", PRESHAPE_REPORT=report)
            results[name].append(step_times(Path(report)))

    print(f"2 ranks, GPT-2 of {LAYERS} layers and width {WIDTH}; medians of {runs} paired runs")
    for step in ("first", "steady"):
        ours = [times[step] for times in results["C++, --preshape"]]
        for name, each in results.items():
            seconds = [times[step] for times in each]
            ratios = sorted(theirs / own for theirs, own in zip(seconds, ours, strict=True))
            print(
                f"{step:6} step  {name:18} {statistics.median(seconds):6.3f} s  "
                f"{statistics.median(ratios):.2f}x the flag's ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )


def depth(folder: Path, runs: int) -> None:
    print("SIMULATED: 1 s in a first forward, 0.5 s in a trace; the first step, in seconds")
    for ranks in (2, 16):
        found: dict[str, list[float]] = {"round": [], "cold": [], "warm": []}
        for _ in range(runs):
            cache = tempfile.mkdtemp(dir=folder)
            for name, seconds in found.items():
                report = tempfile.mkdtemp(dir=folder)
                run(
                    [*TORCHRUN[:-1], ranks, "--no-python", TRAIN.with_name("depth_bench")],
                    PRESHAPE="0" if name == "round" else "1",
                    PRESHAPE_CACHE_DIR=cache,
                    PRESHAPE_REPORT=report,
                )
                seconds.append(step_times(Path(report))["first"])
        medians = (f"{name} {statistics.median(seconds):.2f}" for name, seconds in found.items())
        print(f"{ranks:2} ranks:", *medians)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--depth", action="store_true", help="2 and 16 simulated stages instead")
    parser.add_argument("--peer", nargs="*", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer is not None:
        python_rank(args.peer, Path(os.environ["PRESHAPE_REPORT"]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            (depth if args.depth else compare)(Path(scratch), args.runs)
