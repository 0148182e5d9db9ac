"""`preshape time` on a scripted trainer, whose reports make every figure known in advance."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

PRESHAPE = str(Path(sys.executable).with_name("preshape"))

# Rank 1 enters each step a second after rank 0.
TRAINER = """
import json, os, pathlib, sys
cache, report = (pathlib.Path(os.environ["PRESHAPE_" + name]) for name in ("CACHE_DIR", "REPORT"))
setting = "off" if os.environ["PRESHAPE"] == "measure" else "warm" if cache.exists() else "cold"
if setting == "cold":
    cache.mkdir()
with open("calls", "a") as calls:
    print(setting, os.environ.get("TORCHINDUCTOR_CACHE_DIR"), file=calls)
slowness = [1, 3, 2][(len(open("calls").readlines()) - 1) // 3]
first = {"off": 8, "cold": 4, "warm": 2}[setting] * slowness
mode = "stock" if setting == "off" else sys.argv[1]
report.mkdir()
for rank in range(2):
    with open(report / f"rank{rank}.jsonl", "w") as file:
        for step, seconds in enumerate([first, 1, 1], 1):
            origin = 1e9 + 100 * step
            spans = [{"phase": "compute", "start": origin + seconds - 1, "seconds": 1},
                     {"phase": "<a&b>", "start": origin - 0.5, "seconds": 0.75}]
            print(json.dumps({
                "rank": rank, "step": step, "training": True, "mode": mode, "cache": "none",
                "start": origin - 1 + rank, "seconds": seconds + 1 - rank, "own_seconds": 0,
                "traces": 0, "warmup_messages": 3 * (setting == "off"), "probe_forwards": 0,
                "spans": spans}), file=file)
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test must leave the folder for temporary files empty."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path)
    yield
    assert not list((tmp_path / "tmp").iterdir())


def timed(*options, script=TRAINER, mode="planned"):
    command = [PRESHAPE, "time", *options, "--", sys.executable, "-S", "-c", script, mode]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_figures_are_medians_of_interleaved_pairs():
    summary = json.loads(timed("--json", "--fresh-compile-cache").stdout)
    settings, caches = zip(*map(str.split, Path("calls").read_text().splitlines()), strict=True)
    assert " ".join(settings) == "off cold warm cold warm off off cold warm"
    assert len(set(caches)) == 9
    off, warm = summary["off"], summary["warm"]
    assert off["first_step_seconds"] == {"median": 16, "min": 8, "max": 24, "runs": [8, 24, 16]}
    assert warm["first_step_speedup"]["runs"] == [4, 4, 4]
    assert warm["steady_step_seconds"]["median"] == 1
    assert (off["warmup_messages"]["median"], warm["warmup_messages"]["median"]) == (6, 0)
    assert warm["ranks"][0]["phases"] == {"waiting": 2.75, "compute": 1, "<a&b>": 0.25}
    assert summary["warnings"] == []


def test_table_trace_and_picture():
    result = timed("--runs", "1", "--trace", "trace.json", "--svg", "steps.svg")
    assert "first step 8.00 s 4.00 s 2.00 s" in " ".join(result.stdout.split())
    assert "run 1 of 1, warm: first step in 2.00 s" in result.stderr
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    starts = [event["ts"] for event in events if event["name"] == "compute"]
    assert starts == [7e6, 7e6, 3e6, 3e6, 1e6, 1e6]
    texts = {element.text for element in ElementTree.parse("steps.svg").iter()}
    assert {"<a&b>", "rank 1", "preshape, warm cache: first step in 2.00 s"} <= texts


def test_a_trainer_that_stock_cannot_run_is_timed_without_it():
    script = "import os; assert os.environ['PRESHAPE'] == '1'" + TRAINER
    result = timed("--runs", "1", script=script)
    assert "first step - 4.00 s 2.00 s" in " ".join(result.stdout.split())
    assert result.returncode == 0 and "stock PyTorch cannot run this trainer" in result.stderr


def test_a_late_compile_is_shown_and_counts_as_start_up():
    script = TRAINER.replace("[first, 1, 1]", "[first, 1, 5, 1]").replace(
        '"traces": 0', '"traces": 0, "compiles": (rank + 1) * (step in (1, 3))'
    )
    warm = json.loads(timed("--json", "--runs", "1", script=script).stdout)["warm"]
    assert warm["compiled_steps"] == [
        {"step": 1, "seconds": 2, "compiles": [1, 2]},
        {"step": 3, "seconds": 5, "compiles": [1, 2]},
    ]
    figures = ("steady_step_seconds", "startup_seconds", "compiles")
    assert [warm[name]["median"] for name in figures] == [1, 5, 6]
    assert "warm 3 5.00 s 1, 2" in " ".join(timed("--runs", "1", script=script).stdout.split())


def test_a_fallback_is_pointed_out():
    assert "1 of 1 warm runs fell back" in timed("--runs", "1", mode="fallback").stderr


@pytest.mark.parametrize(
    ("options", "script", "messages"),
    [
        ([], "raise KeyError('no such layer')", ["no such layer", "exited with status 1"]),
        ([], "print('done')", ["wrote no report"]),
        (["--runs", "0"], TRAINER, ["--runs needs a whole number"]),
        (["--runs", "2x"], TRAINER, ["--runs needs a whole number"]),
        (["--trace", "missing/trace.json"], TRAINER, ["--trace cannot write"]),
    ],
    ids=["fails", "silent", "no runs", "misspelt runs", "no folder"],
)
def test_a_failure_names_its_cause_and_leaves_no_output(options, script, messages):
    result = timed("--svg", "steps.svg", *options, script=script)
    assert (result.returncode, result.stdout) == (1, "")
    assert all(message in result.stderr for message in messages)
    assert os.listdir() == ["tmp"]


def test_a_missing_program_is_named():
    result = subprocess.run([PRESHAPE, "time", "--", "./absent"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "cannot run ./absent: No such file" in result.stderr


def test_an_interrupt_ends_the_trainer():
    script = "echo $$ > draft; mv draft pid; exec sleep 60"
    with subprocess.Popen([PRESHAPE, "time", "--", "sh", "-c", script]) as command:
        while not Path("pid").exists() and command.poll() is None:
            time.sleep(0.01)
        command.send_signal(signal.SIGINT)
        assert command.wait(30) == 130
    assert not Path("/proc", Path("pid").read_text().strip()).exists()


def test_a_bundle_adds_a_rehearsed_column():
    Path("job.zip").touch()
    script = TRAINER.replace(
        "[setting] *", '["warm" if os.environ["PRESHAPE_BUNDLE"] else setting] *'
    )
    summary = json.loads(
        timed("--json", "--runs", "1", "--bundle", "job.zip", script=script).stdout
    )
    assert summary["rehearsed"]["first_step_speedup"]["median"] == pytest.approx(
        8 / 6
    )  # The fourth call is slow.
    assert len({line.split()[1] for line in Path("calls").read_text().splitlines()}) == 4
    assert "there is no absent.zip" in timed("--bundle", "absent.zip").stderr
