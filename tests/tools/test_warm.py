"""`preshape warm` on a real trainer, and then that trainer under torchrun."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

PRESHAPE = shutil.which("preshape", path=Path(sys.executable).parent) or "preshape"
TRAINER = [sys.executable, str(Path(__file__).with_name("warm_trainer.py"))]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
slow = pytest.mark.skipif("SLOW_REHEARSALS" not in os.environ, reason="run `make test-rehearsals`")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    yield
    assert not list((tmp_path / "tmp").glob("preshape-*"))
    assert not list(tmp_path.glob("*.tmp"))


def warm(options, *arguments, command=TRAINER):
    words = [PRESHAPE, "warm", *options.split(), "--", *command, *arguments]
    done = subprocess.run(words, capture_output=True, text=True, timeout=400)
    assert not list(Path().glob("checkpoint*")) or done.returncode
    return done


def findings(options, *arguments):
    done = warm(f"--json {options}", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["stages"]


def job(ranks, *arguments, **variables):
    """Returns each rank's steps."""
    command = [sys.executable, *TORCHRUN.split(), str(ranks), TRAINER[1], *arguments]
    variables |= {"PRESHAPE": "1", "PRESHAPE_REPORT": "report"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    files = sorted(Path("report").iterdir())
    steps = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert {(step["cache"], step["traces"]) for step in steps} == {("hit", 0)}, done.stderr
    for step in steps:
        # In each mode, a header for the first microbatch checks the cache.
        opening = step["step"] == 1 or not step["training"]
        assert all((b["corrections"], b["headers"]) == (0, opening) for b in step["boundaries"])
    return steps


def test_a_v_schedule_with_an_untraceable_stage_then_starts_warm():
    quirks = "ZBVZeroBubble", "branches", "evaluates"
    stages = findings("--world-size 2 --evaluate --jobs 2", *quirks)
    assert [stage["rank"] for stage in stages] == [0, 1, 1, 0]
    assert [stage["boundary"]["state"] for stage in stages[:3]] == [
        "learnt",
        "inferred",
        "inferred",
    ]
    assert stages[0]["boundary"]["obstacle"].startswith("warm_trainer.py:")
    assert [tensor["bytes"] for tensor in stages[1]["boundary"]["tensors"]] == [864, 144]
    assert len(job(2, *quirks)) == 6


def test_a_looped_job_of_64_ranks_is_described_and_fake_routing_is_marked():
    done = warm("--world-size 64 --lengths 6,17 --jobs 2", "Interleaved1F1B", "routes")
    assert done.returncode == 0, done.stderr
    rows = [line.split()[:2] for line in done.stdout.splitlines()[2:6]]
    assert rows == [["0", "0"], ["1", "32"], ["2", "0"], ["3", "32"]]
    assert "float32 [2, arg0_dim1, 12], int64 [2, arg0_dim1]" in done.stdout
    assert done.stdout.count("int64 [2, in1_dim1]") == 2
    assert done.stdout.count("UNRELIABLE") == done.stdout.count("stage 1 may differ") == 1
    assert "stage 3 of 4 (rank 32): training at length 17" in done.stderr


@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=GPU)])
def test_from_a_bundle_alone_a_job_with_changing_lengths_compiles_nothing_anew(device, tmp_path):
    quirks = "1F1B", "compiled", "varies"
    stages = findings("--world-size 2 --lengths 4:20 -o job.zip", *quirks)
    assert all(stage["primed"] and stage["compiles"] == 1 for stage in stages)
    assert all(stage["compile_seconds"] > 0 and stage["peak_bytes"] > 0 for stage in stages)
    assert list(Path("cache").iterdir()) and list(Path("compiled/fxgraph").iterdir())
    names = "PRESHAPE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
    elsewhere = {name: str(tmp_path / "elsewhere" / name) for name in names}
    steps = job(2, *quirks, PRESHAPE_BUNDLE="job.zip", **elsewhere)
    assert [any(span["phase"] == "prime" for span in s["spans"]) for s in steps[::3]] == [True] * 2
    for rank in (0, 1):
        hits, misses = json.loads(Path(f"checkpoint{rank}").read_text())
        assert hits > 0 and misses == 0


def test_the_findings_say_what_was_diverted_and_what_was_not_rehearsed():
    Path("saved").mkdir()
    files = [Path(name) for name in ("log", "saved/weights", "model.safetensors")]
    for file in files:
        file.write_text("from the last job")
    script = ["sh", "-c", 'timeout 400 "$@"; : > later', "sh", *TRAINER]
    quirks = "1F1B", "rotates", "compiled", "uncached"
    done = warm("--world-size 4 -o job.zip", *quirks, command=script)
    assert done.returncode == 0, done.stderr
    assert [file.read_text() for file in files] == ["from the last job"] * 3
    assert sorted(os.listdir()) == sorted(
        ["cache", "job.zip", "log", "model.safetensors", "saved", "tmp"]
    )
    for words in (
        "/log (renamed)",
        "/saved (deleted)",
        "/model.safetensors (",
        "ranks 0-3 will miss the compile cache: the back end of torch.compile has no cache",
        "the bundle holds no compiled code",
        "further schedules that were not rehearsed (ScheduleGPipe)",
    ):
        assert words in done.stdout


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ("--world-size 2", ["1F1B", "alone"], "reached an optimizer step with no step of a"),
        ("--world-size 1", ["1F1B"], "rank 0 failed under --world-size 1: "),
        (
            "--world-size 2",
            ["1F1B", "crashes"],
            r"(rank 1) failed under --world-size 2: ValueError: no such \x1b",
        ),
    ],
)
def test_a_trainer_that_cannot_be_rehearsed_gets_one_message(options, arguments, message):
    done = warm(f"{options} -o job.zip", *arguments)
    assert done.returncode == 1 and message in done.stderr.splitlines()[-1], done.stderr
    assert not done.stdout and not Path("job.zip").exists() and not Path("checkpoint0").exists()


@pytest.mark.parametrize(
    ("options", "command", "message"),
    [
        ("", ["true"], "needs --world-size"),
        ("--world-size 2", ["true"], "ended without loading preshape"),
        ("--world-size 2", ["absent"], "cannot run absent: No such file"),
        ("--world-size 2 --timeout 1", ["sleep", "600"], "made no progress for 1.00 s"),
        ("--world-size 2 --lengths 9:3", ["true"], "rising ranges"),
        ("--world-size 2 --lengths 1:99999:1", ["true"], "more than 64 lengths"),
        ("--world-size 2 -o absent/job.zip", ["true"], "cannot write"),
    ],
)
def test_bad_commands(options, command, message):
    done = warm(options, command=command)
    assert done.returncode == 1 and message in done.stderr.splitlines()[-1], done.stderr


def test_ctrl_c_leaves_no_process_and_no_bundle():
    words = [
        PRESHAPE,
        "warm",
        "--world-size",
        "2",
        "-o",
        "job.zip",
        "--",
        *TRAINER,
        "1F1B",
        "hangs",
    ]
    process, started = subprocess.Popen(words, stderr=subprocess.PIPE, text=True), Path("started")
    while process.poll() is None and not (started.exists() and started.read_text().endswith("\n")):
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=30)[1].endswith("interrupted\n")
    assert process.returncode == 130 and not Path("job.zip").exists()
    assert not any(Path(f"/proc/{pid}").exists() for pid in started.read_text().split())
