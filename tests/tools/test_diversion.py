"""A rehearsal leaves existing files as they were. These commands are no trainers, so each rehearsal
fails once its command has run; test_warm.py has the ones that succeed."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from tests.tools import file_shuffler
from tests.tools.test_warm import PRESHAPE, scratch, warm  # noqa: F401


def shell(script, options=""):
    return warm(f"--world-size 1 {options}", command=["sh", "-ec", script])


def python(code, options=""):
    """Returns what the command said, after `code` has run to its end."""
    code = f"import os\n{textwrap.dedent(code)}\nos._exit(42)"
    done = warm(f"--world-size 1 {options}", command=[sys.executable, "-c", code])
    assert "exited with status 42" in done.stderr, done.stderr
    return done.stderr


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


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_no_journal_is_left_for_sqlite_to_apply_to_a_database_that_was_spared(journal):
    database = sqlite3.connect("runs.db")
    database.executescript(f"pragma journal_mode={journal}; create table runs as select 'old'")
    database.close()
    python("""
        import sqlite3
        database = sqlite3.connect("runs.db")
        database.executescript("delete from runs; pragma cache_size=1; begin")
        database.executemany("insert into runs values (?)", [["new" * 1000]] * 100)
    """)
    assert [path.name for path in Path().glob("runs*")] == ["runs.db"]
    assert sqlite3.connect("runs.db").execute("select * from runs").fetchall() == [("old",)]


def test_the_copy_of_a_data_file_keeps_its_holes_and_its_time():
    with open("data", "wb") as file:
        file.truncate(1 << 40)
        file.seek(1 << 39)
        file.write(b"old")
    os.utime("data", (1000, 1000))
    python("""
        file = os.open("data", os.O_RDWR)
        assert (os.stat("data").st_size, os.stat("data").st_mtime) == (1 << 40, 1000)
        assert os.pread(file, 4, 1 << 39) == b"old\\0" and os.pwrite(file, b"new", 1 << 39)
    """)
    with open("data", "rb") as file:
        assert os.pread(file.fileno(), 3, 1 << 39) == b"old"
    os.unlink("data")


def test_a_copy_that_fails_is_explained():
    Path("data").write_bytes(b"x" * 100_000)
    limited = 'trap "" XFSZ; ulimit -f 50; exec "$@"'
    words = ["sh", "-c", limited, "sh", PRESHAPE, "warm", "--world-size", "1", "--"]
    done = subprocess.run([*words, "sh", "-c", ": >> data"], capture_output=True, text=True)
    assert "/data for writing, which fails because it cannot be copied to" in done.stderr
    assert done.returncode == 1 and Path("data").stat().st_size == 100_000


def test_a_folder_that_was_made_again_has_its_name_and_can_hold_sockets():
    file_shuffler.populate("run")
    python("""
        import shutil, socket
        top = os.getcwd()
        shutil.rmtree("run/a")
        os.makedirs("run/a/sockets")
        os.rename("run/c", "run/d")
        for folder in ("run/d", "run/a"):
            os.chdir(f"{top}/{folder}")
            assert os.getcwd() == f"{top}/{folder}"
        os.chdir(top)
        socket.create_server("run/a/sockets/a", family=socket.AF_UNIX).detach()
        socket.socket(socket.AF_UNIX).connect("run/a/sockets/a")
    """)
    assert sorted(os.listdir("run/a")) == ["a", "b"]


def test_a_script_that_was_edited_runs_under_its_own_name():
    Path("start").write_text('#!/bin/sh\necho old > "$0.said"')
    Path("start").chmod(0o755)
    done = shell("sed -i s/old/new/ start; ./start")
    assert Path("start.said").read_text() == "new\n", done.stderr
    assert "old" in Path("start").read_text()


def test_a_file_whose_whole_path_is_too_long_to_examine_is_not_changed(monkeypatch, tmp_path):
    name = "n" * 200
    while len(os.getcwd()) < 3800:
        os.mkdir(name)
        monkeypatch.chdir(name)
    Path(name).mkdir()
    (weights := Path(name, name)).write_text("old")
    done = shell(f"rm {weights}")
    assert weights.read_text() == "old" and "File name too long" in done.stderr


def test_a_new_checkpoint_in_place_of_a_spared_one_is_pointed_out():
    Path("step-900").write_text("old")
    done = shell("touch step-1000 download; rm step-900")
    (warning,) = (line for line in done.stderr.splitlines() if line.startswith("warning"))
    assert "/step-1000 in place of an older one" in warning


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


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the call's number is that of x86-64")
def test_a_host_that_refuses_only_process_vm_readv_is_no_obstacle():
    refusing = """
        import ctypes, os, struct, sys
        steps = (0x20, 0, 0, 0), (0x15, 0, 1, 310), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)
        rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in steps))
        prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", 4, ctypes.addressof(rules))
        assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, program) == 0  # NO_NEW_PRIVS, then SECCOMP.
        os.execvp(sys.argv[1], sys.argv[1:])
    """
    Path("log").write_text("old")
    words = [PRESHAPE, "warm", "--world-size", "1", "--", "sh", "-c", "echo new > log; cp log seen"]
    subprocess.run([sys.executable, "-c", textwrap.dedent(refusing), *words])
    assert (Path("log").read_text(), Path("seen").read_text()) == ("old", "new\n")


def test_a_host_that_refuses_ptrace_gets_an_error_and_runs_nothing():
    # A process can have only one tracer, so an inner rehearsal is refused.
    shell(f"{PRESHAPE} warm --world-size 1 -- touch ran 2> message")
    assert "refuses ptrace" in Path("message").read_text() and not Path("ran").exists()
