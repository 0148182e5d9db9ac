"""`preshape plan` and `preshape show`, as people use and misuse them."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

PRESHAPE = str(Path(sys.executable).with_name("preshape"))


class Model(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.embed = nn.Embedding(10, widths[0])
        self.layers = nn.Sequential(*map(nn.Linear, widths, widths[1:]))

    def forward(self, ids):
        return self.layers(self.embed(ids))


def save(model, path):
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=4096)},)
    ids = torch.zeros(2, 8, dtype=torch.long)
    torch.export.save(torch.export.export(model, (ids,), dynamic_shapes=sizes), path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pt2"
    save(Model([64] * 7), path)
    return path


@pytest.fixture(autouse=True)
def folder(original, tmp_path, monkeypatch):
    shutil.copy(original, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def run(*arguments, status=0):
    result = subprocess.run([PRESHAPE, *arguments], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def first_modules(*arguments):
    stages = json.loads(run("plan", *arguments).stdout)["stages"]
    return [stage["first_module"] for stage in stages[1:]]


def test_plan_then_show():
    table = run("plan", "model.pt2", "--split", " layers.2 , layers.4,", "-o", "~/my plan").stdout
    assert "Stage 1, from layers.2: 8,320 parameters" in table
    assert "Boundary 0: 256*ids_dim0*ids_dim1 bytes = 4.0 KiB" in table
    assert run("show", "my plan").stdout == table
    text = Path("my plan").read_text()
    assert run("show", "my plan", "--json").stdout == text
    Path("windows.json").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    for shape in ["4x2048", "4,2048", "[4, 2048]", "(4, 2048)", " 4 X 2048 "]:
        shown = json.loads(run("show", "windows.json", "--input", shape, "--json").stdout)
        assert shown["boundaries"][1] == [
            {
                "name": "linear_3",
                "shape": [4, 2048, 64],
                "dtype": "float32",
                "requires_grad": True,
                "gradient": True,
                "bytes": 4 * 2048 * 64 * 4,
            }
        ]


def test_stages_balance_compute_and_prefer_narrow_boundaries():
    assert first_modules("model.pt2", "--stages", "3") == ["layers.2", "layers.4"]
    save(Model([512, 512, 64, 64, 64, 64, 64]), "heavy.pt2")
    assert first_modules("heavy.pt2", "--stages", "2") == ["layers.1"]
    save(Model([256, 256, 2, 256, 256]), "waist.pt2")
    assert first_modules("waist.pt2", "--stages", "2") == ["layers.2"]
    save(Model([256, 256, 256, 2, 256, 256, 254]), "late.pt2")
    assert first_modules("late.pt2", "--stages", "2") == ["layers.3"]


def test_the_cache_is_keyed_on_content(monkeypatch):
    monkeypatch.setenv("PRESHAPE_LOG", "debug")
    arguments = ["plan", "model.pt2", "--stages", "2"]
    cold, warm = run(*arguments), run(*arguments)
    assert "cache miss" in cold.stderr
    assert "cache hit" in warm.stderr
    assert cold.stdout == warm.stdout
    assert "cache miss" in run(*arguments, "--rules-only").stderr
    save(Model([32] * 7), "model.pt2")
    assert json.loads(run(*arguments).stdout)["boundaries"][0][0]["shape"][2] == 32


def test_names_stay_text():
    model = Model([4, 4])
    name = 'a\x1b[31m"<b>'
    model.layers.add_module(name, nn.Linear(4, 4))
    save(model, "odd.pt2")
    table = run("plan", "odd.pt2", "--split", f"layers.{name}", "-o", "plan.json").stdout
    text = Path("plan.json").read_text()
    assert json.loads(text)["stages"][1]["first_module"] == f"layers.{name}"
    assert "\x1b" not in table + text + run("plan", "odd.pt2", "--split", name, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.pt2 --stages 2", "missing.pt2: No such file"),
        (". --stages 2", "it is a folder"),
        ("empty.pt2 --stages 2", "the file is empty"),
        ("text.pt2 --stages 2", "not a .pt2 archive"),
        ("half.pt2 --stages 2", "truncated"),
        ("flipped.pt2 --stages 2", "models/model.json is damaged"),
        ("checkpoint.pt --stages 2", "checkpoint from torch.save"),
        ("future.pt2 --stages 2", "export schema 99"),
        ("model.pt2", "--split"),
        ("model.pt2 --split layers.2 --stages 2", "not both"),
        ("model.pt2 --split layer.2", "the nearest is layers.2"),
        ("model.pt2 --split layers.4,layers.2", "it runs before layers.4"),
        ("model.pt2 --split layers.2,layers.2", "a stage would be empty"),
        ("model.pt2 --split embed", "stage 0 would be empty"),
        ("model.pt2 --split ,", "names no module"),
        ("model.pt2 --split layers.2 layers.4", "join them with commas"),
        ("model.pt2 --stages 8", "only 7 layers"),
        ("model.pt2 --stages 0", "at least 1"),
        ("model.pt2 --stages two", "whole number"),
    ],
)
def test_bad_input_gives_one_message_and_no_output(arguments, message):
    whole = Path("model.pt2").read_bytes()
    Path("empty.pt2").touch()
    Path("text.pt2").write_text("hello")
    Path("half.pt2").write_bytes(whole[: len(whole) // 2])
    Path("flipped.pt2").write_bytes(whole.replace(b"aten.linear", b"aten.lineal", 1))
    torch.save({}, "checkpoint.pt")
    with zipfile.ZipFile("future.pt2", "w") as future:
        future.writestr("future/models/model.json", '{"schema_version": {"major": 99}}')

    result = run("plan", *arguments.split(), "-o", "plan.json", status=1)
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not result.stdout
    assert not list(Path().glob("plan.json*"))


def test_a_torchscript_archive_says_how_to_read_it():
    with zipfile.ZipFile("script.pt", "w") as script:
        script.writestr("script/data.pkl", "")
        script.writestr("script/constants.pkl", "")
    assert "build the CMake package" in run("plan", "script.pt", "--stages", "2", status=1).stderr


def test_the_model_is_never_overwritten(original):
    run("plan", "model.pt2", "--stages", "2", "-o", "./model.pt2", status=1)
    assert Path("model.pt2").read_bytes() == original.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan.json --input 4x5000", "only if ids_dim1 <= 4096, but ids_dim1 is 5000"),
        ("plan.json --input 4", "has shape [4], but the plan needs [ids_dim0, ids_dim1]"),
        ("plan.json --input 4x8 --input 4x8", "has 1 input, but got shapes for 2"),
        ("plan.json --input 4x-8", "is not a shape"),
        ("plan.json --input 4x8.5", "is not a shape"),
        ("plan.json --input 9000000000000000000x8", "overflows"),
        ("model.pt2", "is a model, not a plan"),
    ],
)
def test_show_refuses(arguments, message):
    run("plan", "model.pt2", "--stages", "2", "-o", "plan.json")
    result = run("show", *arguments.split(), status=1)
    assert message in result.stderr
    assert not result.stdout
