"""Times building a stage from an archive, and that stage's steady step. A miss exits with 1.

python -m tools.bench.planning.stages
"""

from __future__ import annotations

import argparse
import copy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import preshape
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from examples.hand_split import Part
from tools.bench.planning.compare import Logits, archive
from tools.bench.ranks import ratios, spread

# Each is timed in a new process, as a rank meets it, after the imports that any trainer has.
START = "import sys, time, torch, torch.distributed.pipelining; began = time.perf_counter(); "
LOAD = "torch.export.load(sys.argv[1])"
BUILD = "import preshape; preshape.stage_module(sys.argv[1], preshape.Plan.load(sys.argv[2]), 7)"


def seconds_in_new_process(code: str, *paths: Path) -> float:
    script = f"{START}{code}; print(time.perf_counter() - began)"
    return float(subprocess.check_output([sys.executable, "-c", script, *paths]))


def building(runs: int) -> bool:
    path = archive(80)
    plan = path.with_name("plan16.json")
    preshape.plan(path, [f"net.model.layers.{5 * index}" for index in range(1, 16)]).save(plan)
    pairs = [[seconds_in_new_process(c, path, plan) for c in (LOAD, BUILD)] for _ in range(runs)]
    load, build = zip(*pairs, strict=True)
    print(f"torch.export.load {spread(load)} s, stage_module {spread(build)} s")
    print(f"load / stage_module: {ratios(load, build)}; target: at least 10")
    return statistics.median(a / b for a, b in pairs) >= 10


def step_seconds(stage: nn.Module, hidden: torch.Tensor) -> float:
    began = time.perf_counter()
    result = stage(hidden)
    (result[0] if isinstance(result, tuple) else result).backward(hidden.detach())
    stage.zero_grad()
    return time.perf_counter() - began


def stepping(width: int, length: int, runs: int) -> bool:
    sizes = {"hidden_size": width, "intermediate_size": 7 * width // 2, "num_hidden_layers": 15}
    config = LlamaConfig(vocab_size=256, num_attention_heads=8, num_key_value_heads=1, **sizes)
    lm, dynamic = LlamaForCausalLM(config), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    ids = torch.zeros(2, 8, dtype=torch.long)
    program = torch.export.export(Logits(lm), (ids,), dynamic_shapes=(dynamic,))
    plan = preshape.plan(program, ["net.model.layers.5", "net.model.layers.10"])
    ours, theirs = preshape.stage_module(program, plan, 1), Part(copy.deepcopy(lm), 1, 3)
    hidden = torch.randn(2, length, width, requires_grad=True)
    torch.testing.assert_close(ours(hidden)[0], theirs(hidden), rtol=1e-4, atol=1e-4)
    pairs = []
    for run in range(-2, runs):
        order = 1 if run % 2 else -1
        pairs.append([step_seconds(stage, hidden) for stage in (ours, theirs)[::order]][::order])
    exported, by_hand = zip(*pairs[2:], strict=True)
    print(f"width {width}, length {length}: by hand {spread([1e3 * s for s in by_hand])} ms")
    print(f"exported / by hand: {ratios(exported, by_hand)}; target: at most 1.03")
    return statistics.median(a / b for a, b in pairs[2:]) <= 1.03


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="paired runs; steps get 30 times more")
    runs = parser.parse_args().runs
    torch.set_num_threads(1)
    met = [building(runs), stepping(512, 256, 30 * runs), stepping(64, 16, 100 * runs)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
