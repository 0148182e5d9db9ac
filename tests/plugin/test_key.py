"""What makes a live stage's cache key change, and what does not."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import preshape
import pytest
import torch
from preshape._live.key import StageKey
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.plugin import models
from tests.plugin.ranks import logs, run
from tests.plugin.trainer import Layer, Trainer, data, layers

SOURCE = """
import torch
LIMITS = {"keep": 4}

def shorten(x):
    return x[:, :LIMITS["keep"]]

class Inner(torch.nn.Module):
    def widen(self, x):
        return x.repeat(1, 2)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.inner = torch.nn.Linear(4, 4), Inner()
        self.repeats, self.home = 1, __file__

    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.inner.widen(shorten(self.linear(x))).repeat(self.repeats, 1)
"""


def load(folder, source=SOURCE):
    folder.mkdir(exist_ok=True)
    (folder / "model.py").write_text(source)
    spec = importlib.util.spec_from_file_location("model", folder / "model.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model()


def parts(module, training=True):
    return StageKey(0, 2, torch.device("cpu")).take(module, training)["parts"]


def changed(before, after):
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def test_new_weights_comments_and_another_path_change_nothing(tmp_path):
    assert parts(load(tmp_path / "a")) == parts(load(tmp_path / "b", "# A comment.\n" + SOURCE))


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("self.repeats, 1)", "self.repeats, 2)", "code of Model.forward"),
        ("x[:, :", "x[:, 1:", "code of shorten"),
        ('"keep": 4', '"keep": 3', "code of shorten"),
        ("repeat(1, 2)", "repeat(1, 3)", "code of Inner.widen"),
        ("= 1, __file__", "= 2, __file__", "attribute Model.repeats"),
        ("Linear(4, 4)", "Linear(4, 4).half()", "parameters"),
        ("Linear(4, 4)", "Linear(4, 4).requires_grad_(False)", "trainability"),
    ],
)
def test_an_edit_changes_one_part(tmp_path, old, new, part):
    edited = load(tmp_path / "b", SOURCE.replace(old, new))
    assert changed(parts(load(tmp_path / "a")), parts(edited)) == {part}


def test_autocast_mode_and_hooks():
    layer = Layer()
    before = parts(layer)
    with torch.autocast("cpu"):
        assert changed(before, parts(layer)) == {"autocast"}
    assert changed(before, parts(layer, training=False)) == {"mode"}
    layer.register_forward_hook(lambda _module, _args, output: output[:1])
    assert "hooks" in changed(before, parts(layer))


def test_a_config_value_and_a_patched_library_function(monkeypatch):
    from transformers.models.llama import modeling_llama

    stage = models.llama()[1]
    before = parts(stage)
    stage.model.config._name_or_path = "another/checkpoint"
    assert parts(stage) == before
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    assert "code of apply_rotary_pos_emb" in changed(before, parts(stage))
    stage.model.config.num_hidden_layers = 0
    assert "attribute LlamaModel.config" in changed(before, parts(stage))


def wrapped_stages():
    in_place, by_function = Layer(), Layer()
    in_place.compile()
    by_function.forward = torch.compile(by_function.forward)
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    wrapped = [torch.compile(checkpoint_wrapper(Layer())), in_place, by_function, normed]
    return [parts(stage) for stage in (*wrapped, *models.llama())]


def test_another_interpreter_takes_the_same_keys():
    """Ranks forked from one process share addresses and string hashes; real runs do not."""
    program = "from tests.plugin.test_key import *; print(json.dumps(wrapped_stages()))"
    there = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    for ours, theirs in zip(wrapped_stages(), json.loads(there), strict=True):
        assert not changed(ours, theirs)


def test_a_counter_causes_no_new_key():
    layer, key = Layer(calls=0), StageKey(0, 2, torch.device("cpu"))
    before = key.take(layer, True)
    layer.calls += 1
    assert key.take(layer, True) == before


def train(keep):
    preshape.enable()
    Trainer(layers(Layer(lambda s, x: s.map(x)[:, : s.keep], keep=keep), None)).step(data())


def test_a_miss_says_what_changed():
    assert "cache miss for stage 0 (not cached)" in logs(run(2, train, 3))
    assert "cache hit" in logs(run(2, train, 3))
    assert "changed: attribute Layer.keep" in logs(run(2, train, 4))
    command = [Path(sys.executable).with_name("preshape"), "cache", "explain"]
    assert "attribute Layer.keep" in subprocess.check_output(command, text=True)
