"""`run.py --bench`: times a Llama in four stages, with and without preshape, and makes a table."""

from __future__ import annotations

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from parts import Command, Result, perform

RANK = Path(__file__).with_name("bench_rank.py")
STAGES, MODES, STARTS = 4, ("eager", "compiled"), ("stock", "cold", "warm", "bundle")
# bfloat16 kernels may add in another order from run to run.
LOSS_TOLERANCE = 1e-2

SET_UP = {
    True: "A Llama of 1.1B parameters in bfloat16, in 4 stages that share one GPU; 1F1B with 4 "
    "microbatches of 1,024 tokens.\nInductor compiles each layer.",
    False: "NO GPU: this only shows that the benchmark runs. A Llama of 0.2M parameters in "
    "float32, in 4 stages on Gloo; 1F1B\nwith 4 microbatches of 32 tokens. aot_eager stands in for "
    "Inductor, so the bundle holds no code. Memory is the whole process's.",
}
NOTES = """\
Each figure is from one launch, for the slowest or largest rank; a steady step is the median of 5.
Each launch has empty compile caches, one for each rank. "Warm" has the preshape cache that "cold"
left, and "bundle" only what `preshape warm` packed. Host time is the CPU time of the thread that
calls step(). A layer's figures are for a forward and backward in one process that runs alone.

* Distorted, because the ranks share one device and one host's cores. Their kernels take turns and
  their transfers go over loopback, so a step is slower than on four GPUs, and a host that waits for
  the device may spend CPU time on it. Stages that compile at the same time compete for cores, and
  their autotuning for the GPU, which counts against preshape. Memory and the layer's figures are
  not distorted."""


class Benchmark:
    def __init__(self, folder: Path, deadline: float) -> None:
        self._folder, self._deadline = folder, deadline
        self.results: list[Result] = []
        # By launch, the figures of each of its processes.
        self._figures: dict[str, list[Any]] = {}

    def run(self) -> None:
        """The most wanted figures come first, since the deadline may cut the rest."""
        for mode in reversed(MODES):
            self._launch(mode, "stock", PRESHAPE="0")
            self._launch(mode, "cold")
            self._launch(mode, "warm", PRESHAPE_CACHE_DIR=f"{self._folder}/{mode}-cold/preshape")
            bundle = self._folder / f"{mode}.zip"
            warm: Command = ["preshape", "warm", "--world-size", str(STAGES), "-o", bundle]
            trainer: Command = [sys.executable, RANK, mode, "unused"]
            if self._perform(f"{mode} rehearsal", [*warm, "--jobs", str(STAGES), "--", *trainer]):
                self._launch(mode, "bundle", PRESHAPE_BUNDLE=str(bundle))
            if mode == "compiled":
                self._perform("kernels", [sys.executable, RANK, "kernels", "figures"])

    def _launch(self, mode: str, start: str, **variables: str) -> None:
        torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --no-python"
        caches = "TORCHINDUCTOR_CACHE_DIR=$PWD/inductor$RANK TRITON_CACHE_DIR=$PWD/triton$RANK"
        rank: Command = ["sh", "-c", f'{caches} exec "$@" figures$RANK', "sh", sys.executable, RANK]
        launcher = [sys.executable, "-m", *torchrun.split(), "--nproc-per-node", str(STAGES)]
        name, stock = f"{mode} {start}", f"{mode} stock"
        if self._perform(name, [*launcher, *rank, mode], **variables) and stock in self._figures:
            ours, theirs = self._largest(name, "loss"), self._largest(stock, "loss")
            if not math.isclose(ours, theirs, rel_tol=LOSS_TOLERANCE):
                self.results[-1].outcome = "FAILED"
                self.results[-1].output += f"\nThe loss is {ours}, and stock's is {theirs}."
                del self._figures[name]

    def _perform(self, name: str, command: Command, **variables: str) -> bool:
        """Each command has a new folder, which holds its caches."""
        if time.monotonic() >= self._deadline:
            self.results.append(Result(name, "NOT RUN", 0, "No time was left."))
            return False
        (folder := self._folder / name.replace(" ", "-")).mkdir()
        defaults = {"PRESHAPE": "1", "PRESHAPE_CACHE_DIR": f"{folder}/preshape"}
        defaults["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
        defaults["TRITON_CACHE_DIR"] = f"{folder}/triton"
        self.results.append(perform(name, command, self._deadline, folder, defaults | variables))
        if passed := self.results[-1].outcome == "passed":
            self._figures[name] = [json.loads(f.read_text()) for f in folder.glob("figures*")]
        return passed

    def _largest(self, name: str, figure: str) -> float:
        return max((rank[figure] for rank in self._figures.get(name, [])), default=math.nan)

    def table(self, has_gpu: bool) -> str:
        rows = [["", *STARTS]]
        for title, figure, scale in (
            ("first step, s *", "first", 1),
            ("steady step, ms *", "steady", 1e3),
            ("host time of a steady step, ms *", "host", 1e3),
            ("peak memory, MB", "peak", 1e-6),
        ):
            for mode in MODES:
                values = [scale * self._largest(f"{mode} {start}", figure) for start in STARTS]
                rows.append([f"{mode.capitalize()}: {title}", *_cells(values)])
        seconds = {each.name: each.seconds for each in self.results if each.outcome == "passed"}
        for mode in MODES:
            took = seconds.get(f"{mode} rehearsal", math.nan)
            rows.append([f"{mode.capitalize()}: preshape warm, s *", "", "", "", *_cells([took])])
        kinds, (layer,) = ("static", "dynamic", "eager"), self._figures.get("kernels", [{}])
        rows += [[""], ["", *kinds]]
        for title, figure in (("a steady call", "steady"), ("first call at a new length", "new")):
            values = [1e3 * layer.get(kind, {}).get(figure, math.nan) for kind in kinds]
            rows.append([f"One layer: {title}, ms", *_cells(values)])
        lines = [row[0].ljust(44) + "".join(cell.rjust(17) for cell in row[1:]) for row in rows]
        return "\n".join([SET_UP[has_gpu], "", *map(str.rstrip, lines), "", NOTES])


def _cells(values: list[float]) -> list[str]:
    """Each value after the first is followed by its ratio to the first. "-" was not measured."""
    texts = [
        "-" if math.isnan(value) else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
        for value in values
    ]
    ratios = [math.nan, *(value / values[0] if values[0] else math.nan for value in values[1:])]
    return [
        text if math.isnan(ratio) else f"{text} ({ratio:.2f}x)"
        for text, ratio in zip(texts, ratios, strict=True)
    ]
