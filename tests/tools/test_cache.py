"""`preshape cache` on the entries that `preshape plan` leaves."""

import os
import subprocess
import sys
from pathlib import Path

import preshape
import pytest
import torch

from tests.plugin.ranks import run as run_ranks
from tests.plugin.trainer import WIDTH, Layer, Trainer, data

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


class Stage(torch.nn.Sequential):
    pass


def train(first):
    preshape.enable()
    Trainer([Stage(*first), Layer()]).step(data())


def test_explain_gives_the_nearest_entry_or_says_that_the_model_is_another(folder):
    def explained(*first):
        run_ranks(2, train, first, PRESHAPE_CACHE_DIR=folder)
        lines = run("cache", "explain").splitlines()
        return [line for line in lines if not line.startswith("stage 1")]

    explained(Layer(), torch.nn.Dropout(0.0))
    (nearest,) = (line[:12] for line in run("cache", "list").splitlines() if "stage 0" in line)
    (line,) = explained(torch.nn.LayerNorm(WIDTH), torch.nn.GELU(), torch.nn.Softmax(-1))
    assert "another model" in line
    heading, *parts = explained(Layer(), torch.nn.Dropout(0.0, inplace=True))
    assert f"the nearest entry, {nearest}," in heading
    assert len(parts) == 1 and parts[0].endswith("Dropout.inplace")


@pytest.mark.parametrize(
    ("action", "message"), [("clean", "is not an action"), ("clear", "cannot read the cache")]
)
def test_bad_input(folder, action, message):
    folder.touch()
    result = subprocess.run([PRESHAPE, "cache", action], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
