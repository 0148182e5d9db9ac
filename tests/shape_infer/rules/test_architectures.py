"""Whole models, by rules alone, against real runs at sizes that were not traced.

`make architectures` runs them all; otherwise a sample does.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.shape_infer.rules.architectures import ARCHITECTURES, prepare
from tests.shape_infer.rules.runs import inferred_values

SAMPLE = ["llama", "t5", "mixtral", "mamba", "wav2vec2", "clip", "timm/test_resnet"]
NAMES = list(ARCHITECTURES) if os.environ.get("ALL_ARCHITECTURES") else SAMPLE


def preshape(*arguments):
    command = [Path(sys.executable).with_name("preshape"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", NAMES)
def test_every_value(name):
    archive, record = prepare(name)
    for run in record["runs"]:
        inferred = inferred_values(archive, run["inputs"])
        assert {value: inferred[value] for value in run["tensors"]} == run["tensors"]


@pytest.mark.parametrize("name", NAMES)
def test_cut_at_every_block(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PRESHAPE_CACHE_DIR", str(tmp_path))
    archive, record = prepare(name)
    plan = tmp_path / "plan.json"
    preshape("plan", archive, "--split", ",".join(record["blocks"]), "--rules-only", "-o", plan)
    for run in record["runs"]:
        inputs = [f"--input={'x'.join(map(str, shape))}" for shape in run["inputs"]]
        boundaries = json.loads(preshape("show", plan, "--json", *inputs))["boundaries"]
        assert len(boundaries) == len(record["blocks"]) >= 2
        for boundary in boundaries:
            planned = {t["name"]: [t["shape"], t["dtype"], t["requires_grad"]] for t in boundary}
            assert planned
            assert planned == {value: run["tensors"][value] for value in planned}
