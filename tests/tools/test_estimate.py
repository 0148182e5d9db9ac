"""What `preshape warm` estimates. Only benchmarks compare its times with real launches."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "tools/bench"))
import estimates
from forked import commands_for


@pytest.fixture(scope="module")
def trainer():
    with commands_for(str(Path(__file__).with_name("measured_trainer.py"))) as command:
        yield command


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def warm(trainer, options, arguments="--blocks 1,1"):
    words = [estimates.PRESHAPE, "warm", "--world-size", "2", *options.split(), "--", *trainer]
    return subprocess.run([*words, *arguments.split()], capture_output=True, text=True)


@pytest.mark.parametrize(
    "case", [("dense", "1F1B", 2, True), ("experts", "ZBVZeroBubble", 1, False)], ids=str
)
def test_each_ranks_peak_is_that_of_a_real_launch_at_other_lengths_too(trainer, case):
    errors = estimates.memory_errors(trainer, *case)
    assert errors == [pytest.approx([0, 0, 0], abs=0.05)] * 2


def test_a_job_that_does_not_fit_fails_and_gets_a_cut_that_does(trainer):
    options = "--memory 16MB --lengths 8,16 --evaluate --svg step.svg --trace step.json"
    done = warm(trainer, options, "--blocks 5,1 --inner 1024 --rows 1")
    assert done.returncode == 1, done.stderr
    assert "does not fit in 16.0 MB: rank 0 needs" in done.stderr.splitlines()[-1]
    lines = done.stdout.splitlines()
    first = next(n for n, line in enumerate(lines) if line.startswith("rank  idle"))
    assert " NO " in lines[first + 1] and " yes " in lines[first + 2] and len(lines) <= 24
    for words in (
        "With 3, 3 blocks in place of 5, 1",
        "--split model.layers.3\n",
        "--pipeline-model-parallel-layout 'Et*3|t*3,L'",
        "Collectives were fake",
        "no communication buffers",
        "to accumulate them, add at most 4.4 MB to a rank",
    ):
        assert words in done.stdout
    assert "With 3, 3 blocks: simulated step" in "".join(
        ElementTree.parse("step.svg").getroot().itertext()
    )
    names = [event["name"] for event in json.loads(Path("step.json").read_text())["traceEvents"]]
    assert all(names.count(f"{s}{p}{m}") == 2 for s in "01" for p in "FB" for m in range(4))


def test_the_trainers_own_optimizer_counts_and_its_hooks_do_not_run(trainer, monkeypatch):
    monkeypatch.setenv("FAULT", "hooks")
    done = warm(
        trainer,
        "--json --bandwidth 1kB/s --memory 7MB",
        "--blocks 0,4 --inner 1024 --rows 1 --lengths 4",
    )
    estimate = json.loads(done.stdout)["estimate"]
    assert not Path("stepped").exists()
    for rank in estimate["ranks"]:
        assert rank["optimizer_bytes"] == pytest.approx(rank["weight_bytes"], rel=1e-3)
        parts = ("weight", "gradient", "optimizer", "activation", "other")
        assert sum(rank[f"{part}_bytes"] for part in parts) == rank["peak_bytes"]
    # Four activations and then a gradient cross one after another, each of 1,024 bytes.
    assert estimate["step"]["schedule_seconds"] > 5 * 1.024
    expected = [
        ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.rotary_emb"],
        ["model.layers.2", "model.layers.3", "model.norm", "model.rotary_emb", "lm_head"],
    ]
    assert estimate["cut"]["settings"]["nemo_automodel"] == {"module_fqns_per_model_part": expected}


def ranks_of(done):
    assert done.returncode == 0, done.stderr
    estimate = json.loads(done.stdout)["estimate"]
    assert not estimate["failure"]
    return estimate["ranks"]


def test_an_optimizers_copies_of_the_weights_count_and_a_dropped_optimizer_does_not(
    trainer, monkeypatch
):
    monkeypatch.setenv("FAULT", "copies")
    for rank in ranks_of(warm(trainer, "--json", "--blocks 1,1 --rows 1 --lengths 2")):
        # The copies, their gradients and their momentum, each with twice the bits.
        assert rank["optimizer_bytes"] == pytest.approx(6 * rank["weight_bytes"], rel=1e-3)


@pytest.mark.parametrize("quirk", ["replicated", "tied"])
def test_a_job_with_ddp_or_tied_weights_is_estimated(trainer, monkeypatch, quirk):
    monkeypatch.setenv("FAULT", quirk)
    assert len(ranks_of(warm(trainer, "--json --timeout 60"))) == 2


def test_weights_that_an_evaluation_has_gathered_count_as_shards(trainer):
    done = warm(trainer, "--json --evaluate", "--blocks 1 --shards 2")
    weights = 2 * 512 * 64 + 4 * 64 * 64 + 3 * 64 * 176 + 3 * 64
    assert ranks_of(done)[0]["weight_bytes"] == pytest.approx(4 * weights / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raises", r"IndexError: no more \x1b images"),
        ("dies", "its process"),
        ("recompiles", "recompile"),
    ],
)
def test_a_stage_that_cannot_be_measured_costs_only_the_estimate(
    trainer, monkeypatch, fault, reason
):
    monkeypatch.setenv("FAULT", fault)
    done = warm(trainer, "")
    assert done.returncode == 0, done.stderr
    (line,) = (line for line in done.stdout.splitlines() if "estimate" in line)
    assert "stage 1 could not be measured" in line and reason in line
    assert "Start the job with PRESHAPE=1" in done.stdout and list(Path("cache").iterdir())


def test_measuring_leaves_the_cache_as_it_is(trainer, monkeypatch):
    def cache_after(options, folder):
        monkeypatch.setenv("PRESHAPE_CACHE_DIR", folder)
        estimate = json.loads(warm(trainer, f"--json --lengths 8 {options}").stdout)["estimate"]
        # An entry begins with its checksum, and holds the time at which it was written.
        timeless = re.compile(r'^.*\n|"written":\d+')
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return estimate, {path.name: timeless.sub("", path.read_text()) for path in files}

    (estimate, files), (nothing, expected) = cache_after("", "a"), cache_after("--no-estimate", "b")
    assert estimate["measured_lengths"] == [8, 32] and nothing is None
    assert files and files == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--memory 80", "--memory needs a positive number with a unit"),
        ("--memory nanGiB", "--memory needs a positive number with a unit"),
        ("--memory 0GB", "--memory needs a positive number with a unit"),
        ("--bandwidth 25GB", "such as 25GB/s"),
        ("--svg absent/step.svg", "--svg cannot write"),
        ("--no-estimate --memory 1GB", "--memory cannot be given with --no-estimate"),
    ],
)
def test_bad_options(options, message):
    done = warm(["true"], options, "")
    assert done.returncode == 1 and message in done.stderr
