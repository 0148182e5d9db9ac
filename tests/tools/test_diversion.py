"""A rehearsal leaves existing files as they were. These commands are no trainers, so each rehearsal
fails once its command has run; test_warm.py has the ones that succeed."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.tools import file_shuffler
from tests.tools.test_warm import PRESHAPE, scratch, warm  # noqa: F401


def shell(script, options=""):
    return warm(f"--world-size 1 {options}", command=["sh", "-ec", script])


def test_random_changes_look_real_to_the_trainer_and_are_not(monkeypatch, tmp_path):
    seeds = 20
    command = [sys.executable, file_shuffler.__file__, str(seeds)]
    for side in ("real", "rehearsed"):
        for seed in range(seeds):
            file_shuffler.populate(f"{side}/{seed}")
    subprocess.run([*command, "../real.json"], cwd="real", check=True)
    monkeypatch.chdir("rehearsed")
    before = file_shuffler.contents(".")
    done = warm("--world-size 1", command=[*command, "../rehearsed.json"])
    assert "ended without loading preshape" in done.stderr, done.stderr
    real, rehearsed = (
        json.loads((tmp_path / f"{side}.json").read_text()) for side in ("real", "rehearsed")
    )
    for seed in range(seeds):
        for step, (expected, seen) in enumerate(zip(real[seed], rehearsed[seed], strict=True)):
            assert seen == expected, f"seed {seed}, step {step}"
    assert before.items() <= file_shuffler.contents(".").items()
    monkeypatch.chdir("../real")
    assert len(before.items() - file_shuffler.contents(".").items()) > len(before) / 2


def test_the_programs_of_a_shell_script_are_covered_and_new_files_are_kept():
    file_shuffler.populate("run")
    os.link("run/b", "twin")
    before = file_shuffler.contents("run")
    done = shell("""
        rm -rf run/a; mkdir run/a; cd run/a; echo new > here; cd ../..
        ln run/c/c hard; echo emptied > hard; echo emptied > twin
        sed -i s/old/edited/ run/b; mv run/c run/d; cp -p run/b run/d/copy
        printf '#!/bin/sh\necho ran' > run/d/c; chmod +x run/d/c
        (ls run run/a run/d; cat run/d/copy; echo; run/d/c) | xargs > seen
    """)
    seen = "run: a b d link run/a: here run/d: c copy link edited b ran\n"
    assert Path("seen").read_text() == seen, done.stderr
    assert file_shuffler.contents("run") == before
    for line in ("run/a (deleted)", "run/b (replaced)", "run/c (renamed)", "remote storage"):
        assert line in done.stderr
    assert "run/a/b" not in done.stderr


def test_in_place_lets_the_changes_through():
    Path("log").write_text("old")
    done = shell("echo new > log", "--in-place")
    assert Path("log").read_text() == "new\n" and "diverted" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_loses_nothing_and_leaves_no_process(number, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # A killed command cannot remove its workspace.
    Path("weights").write_text("old")
    script = "rm weights; echo $$ > draft; mv draft started; exec sleep 600"
    words = [PRESHAPE, "warm", "--world-size", "1", "--", "sh", "-c", script]
    process = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not Path("started").exists():
        time.sleep(0.02)
    assert Path("weights").read_text() == "old"
    process.send_signal(number)
    log = process.communicate(timeout=30)[1]
    assert ("weights (deleted)" in log) == (number == signal.SIGINT)
    deadline, command = time.monotonic() + 30, f"/proc/{Path('started').read_text().strip()}/exe"
    while os.path.exists(command):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert Path("weights").read_text() == "old"


def test_a_host_that_refuses_ptrace_gets_an_error_and_runs_nothing():
    # A process can have only one tracer, so an inner rehearsal is refused.
    shell(f"{PRESHAPE} warm --world-size 1 -- touch ran 2> message")
    assert "refuses ptrace" in Path("message").read_text() and not Path("ran").exists()
