"""`preshape cache` on the entries that `preshape plan` leaves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PRESHAPE = Path(sys.executable).with_name("preshape")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PRESHAPE_CACHE_DIR", "~/my cache")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "my cache"


def run(*words):
    return subprocess.check_output([PRESHAPE, *words], text=True)


def test_each_action(folder):
    assert "no entries" in run("cache", "list")
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    torch.export.save(torch.export.export(model, (torch.zeros(1, 2),)), "model.pt2")
    run("plan", "model.pt2", "--split", "1")
    assert "nothing to compare" in run("cache", "explain")
    run("plan", "model.pt2", "--split", "2")
    heading, *parts = run("cache", "explain").splitlines()
    assert "model.pt2" in heading
    assert [part.strip() for part in parts] == ["split"]
    assert len(run("cache", "list").splitlines()) == 2

    entry = next(folder.iterdir())
    entry.write_bytes(entry.read_bytes()[:-9])
    Path(f"{entry}.123.tmp").touch()
    assert "entries 1 unusable 2" in " ".join(run("cache", "stats").split())

    foreign = {"notes.txt", "mine.entry", f"{entry.name}.bak"}
    for name in foreign:
        (folder / name).touch()
    assert "removed 3 files" in run("cache", "clear")
    assert set(os.listdir(folder)) == foreign


@pytest.mark.parametrize(
    ("action", "message"), [("clean", "is not an action"), ("clear", "cannot read the cache")]
)
def test_bad_input(folder, action, message):
    folder.touch()
    result = subprocess.run([PRESHAPE, "cache", action], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
