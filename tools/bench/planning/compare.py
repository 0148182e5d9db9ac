"""Times `preshape plan` against torch.export.load, and evaluation against SymPy, on a 70B Llama.

The model is exported once, on the meta device, into build/bench/. A missed target exits with 1.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import sympy
import torch

BUILD = Path(__file__).resolve().parents[3] / "build"
PRESHAPE = Path(sys.executable).with_name("preshape")


class Logits(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.net(ids, use_cache=False).logits


def archive(layers: int) -> Path:
    path = BUILD / "bench" / f"llama70b-{layers}-layers-torch{torch.__version__}.pt2"
    if path.exists():
        return path
    from transformers import LlamaConfig, LlamaForCausalLM

    print(f"exporting {layers} layers to {path}", file=sys.stderr)
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
        ids = torch.zeros(2, 128, dtype=torch.long)
    dynamic = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(Logits(model), (ids,), dynamic_shapes=(dynamic,))
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, path.with_suffix(".part.pt2"))
    return path.with_suffix(".part.pt2").rename(path)


def measure(command: str, *arguments: object, **environment: str) -> Any:
    """Runs one of the benchmark programs, which print JSON."""
    program = BUILD / "dev" / "bin" / command
    output = subprocess.check_output([program, *map(str, arguments)], env=os.environ | environment)
    return json.loads(output)


def time_plan(path: Path, output: Path) -> dict[str, float]:
    """The whole process, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        arguments = (PRESHAPE, "plan", path, "--stages", 4, "-o", output)
        return measure("measure_process", *arguments, PRESHAPE_CACHE_DIR=cache)


def time_load(path: Path) -> dict[str, float]:
    """The call alone: starting Python and importing PyTorch are not counted."""
    wall, cpu = time.perf_counter(), time.process_time()
    torch.export.load(path)
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def time_sympy(plan: Path) -> float:
    """Seconds to substitute sizes into boundary 0; they are new, so no cache of SymPy helps."""
    document = json.loads(plan.read_text())
    symbols = [sympy.Symbol(symbol["name"]) for symbol in document["symbols"]]
    sizes = [sympy.sympify(size) for item in document["boundaries"][0] for size in item["shape"]]
    lengths = iter(range(time.time_ns() % 10**6, 10**7))

    def substitute() -> list[int]:
        values = dict(zip(symbols, (4, next(lengths)), strict=True))
        return [int(size.subs(values)) for size in sizes]

    return timeit.timeit(substitute, number=2000, timer=time.process_time) / 2000


def time_evaluate(plan: Path) -> float:
    report = measure("evaluate_bench", "--benchmark_format=json", plan)
    return report["benchmarks"][0]["cpu_time"] * 1e-9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="paired runs (default 3)")
    runs = parser.parse_args().runs
    small, large = archive(8), archive(80)
    plan = BUILD / "bench" / "plan.json"
    time_load(small)

    def middle(samples: list[dict[str, float]]) -> dict[str, float]:
        return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}

    rows = []
    for _ in range(runs):
        load = time_load(large)
        few, many = (middle([time_plan(path, plan) for _ in range(5)]) for path in (small, large))
        theirs, ours = time_sympy(plan), time_evaluate(plan)
        rows.append(
            {
                "torch.export.load, s": load["wall"],
                "preshape plan, ms": many["wall"] * 1e3,
                "load / plan": load["wall"] / many["wall"],
                "load / plan, CPU time": load["cpu"] / many["cpu"],
                "plan's peak memory, MB": many["bytes"] / 1e6,
                "SymPy substitution, us": theirs * 1e6,
                "boundary evaluation, us": ours * 1e6,
                "SymPy / evaluation": theirs / ours,
                "80 layers / 8, time": many["wall"] / few["wall"],
                "80 layers / 8, memory": many["bytes"] / few["bytes"],
            }
        )
    floors = {"load / plan": 200, "SymPy / evaluation": 100}
    ceilings = {"plan's peak memory, MB": 150, "80 layers / 8, time": 12}
    ceilings["80 layers / 8, memory"] = 12
    missed = False
    for name, value in middle(rows).items():
        target = f"at least {floors[name]}" if name in floors else ""
        target = f"at most {ceilings[name]}" if name in ceilings else target
        met = floors.get(name, value) <= value <= ceilings.get(name, value)
        missed |= not met
        low, high = min(row[name] for row in rows), max(row[name] for row in rows)
        spread = f"({low:.2f} to {high:.2f})"
        print(f"{name:26}{value:9.2f}  {spread:22}{target}{'' if met else ': MISSED'}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
