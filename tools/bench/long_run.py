"""Memory, traces and Store keys over 1,000 steps with random lengths and batch sizes."""

from __future__ import annotations

import json
import os
import random
import tempfile
from functools import partial
from pathlib import Path

import preshape
import torch
import torch.distributed as dist
from first_step import Blocks, Setup
from ranks import on_ranks
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

STEPS, WIDTH = 1000, 32


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def train(folder: str) -> str:
    preshape.enable(cache_dir=folder, report=folder, strict=True)
    rank, sizes = dist.get_rank(), random.Random(0)
    stage = PipelineStage(Blocks(Setup(width=WIDTH)), rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    memory, shapes = [], set()
    for step in range(1, STEPS + 1):
        batch = torch.randn(sizes.randint(2, 9), sizes.randint(1, 128), WIDTH)
        shapes.add(batch.shape)
        schedule.step(*([] if rank else [batch]), target=batch)
        stage.submod.zero_grad()
        if step % 200 == 0:
            memory.append(f"{resident_megabytes():.1f}")
    lines = Path(folder, f"rank{rank}.jsonl").read_text().splitlines()
    traces = sum(json.loads(line)["traces"] for line in lines)
    keys = dist.distributed_c10d._get_default_store().num_keys()
    return (
        f"rank {rank}: {len(shapes)} shapes, {traces} traces, {keys} keys in the Store; "
        f"resident MB every 200 steps: {', '.join(memory)}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        print(*on_ranks(2, partial(train, cache)), sep="\n")
