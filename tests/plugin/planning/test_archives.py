"""Archives as PyTorch writes them."""

import contextlib
import json
import os
import subprocess
import sys
import zipfile

import preshape
import pytest
import torch
from preshape._native import library_path
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim

from tests.plugin.planning.checks import export


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 8)
        self.twins = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 8, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, extra, factor, *, bias):
        hidden = self.embed(ids) * factor + bias.sum()
        if ids.shape[1] % 4 == 0 and extra["sizes"][0].shape[0] > 3:
            hidden = hidden + 1
        return self.head(self.twins(hidden))


def guarded(weights=contextlib.nullcontext, strict=False):
    with weights():
        model, bias = Guarded(), torch.zeros(6)
        args = (torch.zeros(2, 8, dtype=torch.long), {"sizes": [torch.zeros(5)]}, 3)
    shapes = {
        "ids": {0: Dim.AUTO, 1: Dim.AUTO},
        "extra": {"sizes": [{0: Dim.AUTO}]},
        "factor": None,
        "bias": {0: 2 * Dim("half", max=20)},
    }
    return torch.export.export(model, args, {"bias": bias}, dynamic_shapes=shapes, strict=strict)


def saved(program, path):
    torch.export.save(program, path)
    return path


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return saved(guarded(), tmp_path_factory.mktemp("archive") / "model.pt2")


SPLIT = ["twins", "twins.2", "head"]


@pytest.mark.parametrize(
    "weights", [lambda: torch.device("meta"), lambda: FakeTensorMode(allow_non_fake_inputs=True)]
)
def test_weights_without_data_give_the_same_plan(weights, archive, tmp_path):
    plan = preshape.plan(saved(guarded(weights), tmp_path / "empty.pt2"), SPLIT)
    assert plan == preshape.plan(archive, SPLIT)
    assert plan.tied == [{"names": ["embed.weight", "head.weight"], "stages": [0, 3]}]


@pytest.mark.parametrize("strict", [False, True])
def test_guards_and_ranges_become_conditions(strict):
    plan = preshape.plan(guarded(strict=strict), SPLIT)
    assert [tie["stages"] for tie in plan.tied] == [[0, 3]]
    assert plan.boundaries((1, 12), (4,), (40,))[0][0]["shape"] == [1, 12, 8]
    for shapes, message in [
        ([(2, 6), (5,), (6,)], "ids_dim1 % 4 == 0, but ids_dim1 is 6"),
        ([(2, 8), (3,), (6,)], "extra_sizes_0_dim0 >= 4"),
        ([(2, 8), (5,), (7,)], r"\(bias\) has shape \[7\], but the plan needs \[2\*bias_dim0_root"),
        ([(2, 8), (5,), (42,)], "bias_dim0_root <= 20"),
    ]:
        with pytest.raises(preshape.Error, match=message):
            plan.boundaries(*shapes)


def test_stage_0_takes_the_model_s_arguments():
    program = guarded()
    first = preshape.stage_module(program, preshape.plan(program, SPLIT), 0)
    ids, extra, bias = torch.ones(2, 4, dtype=torch.long), {"sizes": [torch.ones(4)]}, torch.ones(2)
    (hidden,) = first(ids, bias=bias, factor=3, extra=extra)
    torch.testing.assert_close(hidden, first.embed.weight[ids] * 3 + 2 + 1)
    with pytest.raises(preshape.Error, match=r"traced with \[3\], but got \[4\]"):
        first(ids, extra, 4, bias=bias)
    with pytest.raises(preshape.Error, match="takes 3 tensors, not 1"):
        first(ids)


def test_a_static_plan_says_so():
    program = export(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.zeros(2, 4), dims=())
    plan = preshape.plan(program, stages=2)
    assert "holds for these input shapes only" in str(plan)
    with pytest.raises(preshape.Error, match="holds for that shape only"):
        plan.boundaries((3, 4))


def test_an_archive_over_4_gb(archive, tmp_path):
    """The graph lies behind 5 GB of weights, which are a hole in a sparse file."""
    path = tmp_path / "large.pt2"
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "w") as target:
        target.writestr("model/data/weights/weight_99", b"")
        target.filelist[0].file_size = target.filelist[0].compress_size = 5 << 30
        target.start_dir += 5 << 30
        for name in source.namelist():
            target.writestr(name, source.read(name), zipfile.ZIP_DEFLATED)
    assert path.stat().st_size > 5 << 30
    assert preshape.plan(path, SPLIT) == preshape.plan(archive, SPLIT)


def zipped_again(archive, path, rename, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "a", method) as target:
        for name in source.namelist():
            target.writestr(rename(name.partition("/")[2]), source.read(name))
    return path


@pytest.mark.parametrize(
    "rename", [str, "home/me/model/{}".format, lambda name: "model\\" + name.replace("/", "\\")]
)
def test_an_archive_zipped_again_at_another_depth(archive, tmp_path, rename):
    path = zipped_again(archive, tmp_path / "again.pt2", rename)
    with zipfile.ZipFile(path, "a") as target:
        target.writestr("__MACOSX/model/._archive_format", b"")
    assert preshape.plan(path, SPLIT) == preshape.plan(archive, SPLIT)


def test_a_zip_file_that_cannot_be_read_says_why(archive, tmp_path):
    with zipfile.ZipFile(tmp_path / "around.zip", "w") as around:
        around.write(archive, "model.pt2")
    zipped_again(archive, tmp_path / "two.zip", "a/{}".format)
    for path, message in [
        (zipped_again(archive, tmp_path / "two.zip", "b/{}".format), "several archives"),
        (zipped_again(archive, tmp_path / "lzma.pt2", str, zipfile.ZIP_LZMA), "zip method 14"),
        (tmp_path / "around.zip", "a zip file around model.pt2; unpack that first"),
    ]:
        with pytest.raises(preshape.Error, match=message):
            preshape.plan(path, SPLIT)


def test_stages_that_are_already_split(tmp_path):
    class Second(nn.Module):
        def forward(self, input, mask):
            return input.flatten(0, 1), mask.sum(1) > 0

    class Third(nn.Module):
        def forward(self, rows, keep):
            return rows.sum() + keep.sum()

    def stage(name, module, *inputs, dims=(0, 1)):
        return saved(export(module, *inputs, dims=dims), tmp_path / f"{name}.pt2")

    first = stage("first", nn.Embedding(9, 4), torch.zeros(2, 3, dtype=torch.long))
    second = stage("second", Second(), torch.zeros(5, 6, 4), torch.zeros(7, 8))
    third = stage("third", Third(), torch.zeros(9, 4), torch.zeros(3, dtype=torch.bool), dims=(0,))
    plan = preshape.plan([first, second, third])
    assert [item["stage"] for item in json.loads(plan.to_json())["inputs"]] == [0, 1]
    rows, keep = plan.boundaries((3, 10), (4, 2))[1]
    assert (rows["shape"], rows["requires_grad"]) == ([30, 4], True)
    assert (keep["shape"], keep["dtype"]) == ([4], "bool")

    wide = stage("wide", nn.Linear(5, 5), torch.zeros(2, 3, 5))
    with pytest.raises(preshape.Error, match=r"stage 1: its input .*5\], but boundary 0 .*4\]"):
        preshape.plan([first, wide])
    with pytest.raises(preshape.Error, match="stage 2: it has 1 inputs, but stage 1 has 2"):
        preshape.plan([first, second, wide])


def test_an_operator_with_no_rule_takes_its_recorded_shape():
    @torch.library.custom_op("planning_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, x])

    twice.register_fake(lambda x: torch.cat([x, x]))

    class Twice(nn.Module):
        def forward(self, x):
            return twice(x)

    program = export(nn.Sequential(Twice(), nn.Linear(4, 4)), torch.zeros(3, 4), dims=(0,))
    assert preshape.plan(program, ["1"]).boundaries((5, 4))[0][0]["shape"] == [10, 4]
    with pytest.raises(preshape.Error, match=r"planning_test\.twice"):
        preshape.plan(program, ["1"], rules_only=True)


def test_the_extension_plans_without_the_package(archive):
    script = f"""
import json, sys, torch
torch.ops.load_library({str(library_path())!r})
plan = torch.ops.preshape.plan_files([{str(archive)!r}], '{{"split": ["head"]}}')
print(torch.ops.preshape.plan_boundaries(plan, "[[3, 16], [5], [6]]"))
assert "preshape" not in sys.modules
"""
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert json.loads(output)[0][0]["shape"] == [3, 16, 8]
