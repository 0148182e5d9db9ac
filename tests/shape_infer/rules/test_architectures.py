"""Whole models, by rules alone, against real runs at sizes that were not traced.

`make architectures` runs them all; otherwise a sample does.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.shape_infer.rules.architectures import ARCHITECTURES, SIZES, make_inputs, prepare
from tests.shape_infer.rules.runs import inferred_values, real_run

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


@pytest.mark.parametrize("name", ["llama", "timm/test_resnet"])
def test_decomposed_to_core_aten(name, tmp_path):
    program = torch.export.load(prepare(name)[0]).run_decompositions()
    torch.export.save(program, tmp_path / "model.pt2")
    inputs = [tensor for tensor, _ in make_inputs(ARCHITECTURES[name][0], *SIZES[1]).values()]
    real = real_run(program, inputs)
    inferred = inferred_values(tmp_path / "model.pt2", [tensor.shape for tensor in inputs])
    assert {value: inferred[value] for value in real} == real


@pytest.mark.parametrize("name", NAMES)
def test_cut_at_every_block(name, tmp_path):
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
