"""The GPU kit's benchmark. With no GPU it runs small, on Gloo."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.tools.test_warm import scratch, slow  # noqa: F401

KIT = Path(__file__).parents[2] / "tools" / "kit"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(KIT)
    return __import__("bench")


def figures(text):
    """The cells of each row of the table, without their ratios."""
    rows = re.findall(r"^((?:Eager|Compiled|One layer): .{1,35}?)  +(.*)$", text, re.MULTILINE)
    return {title: re.sub(r" \(\S+x\)", "", cells).split() for title, cells in rows}


def test_the_deadline_ends_a_launch_and_the_table_shows_no_figure(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(bench, "RANK", tmp_path / "hangs.py")
    bench.RANK.write_text("import time; time.sleep(600)")
    benchmark = bench.Benchmark(tmp_path, time.monotonic() + 0.5)
    benchmark.run()
    assert [result.outcome for result in benchmark.results] == ["TOO SLOW"] + ["NOT RUN"] * 8
    rows = figures(benchmark.table(has_gpu=False))
    assert len(rows) == 12 and {cell for cells in rows.values() for cell in cells} == {"-"}


@slow
@pytest.mark.timeout(2000)
def test_the_benchmark_fills_its_table(tmp_path):
    kit = shutil.copytree(KIT, tmp_path / "kit")
    if sys.pycache_prefix:
        (kit / "bytecode").symlink_to(sys.pycache_prefix)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, kit / "run.py", "--bench", "--minutes", "30"]
    done = subprocess.run(command, env=os.environ | {"PATH": path})
    results = (kit / "results.txt").read_text()
    assert done.returncode == 0, results
    assert results.startswith("NO GPU") != torch.cuda.is_available() and "* Distorted" in results
    rows = figures(results)
    assert [len(cells) for cells in rows.values()] == [4] * 8 + [1] * 2 + [3] * 2
    assert all(float(cell) > 0 for cells in rows.values() for cell in cells)
