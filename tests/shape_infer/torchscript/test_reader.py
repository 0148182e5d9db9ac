"""Plans of torch.jit.trace archives, against real runs at sizes that were not traced."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

# The newest PyTorch keeps these but no longer exports them from torch.jit.
from torch.jit._script import script
from torch.jit._trace import trace
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.shape_infer.rules import architectures
from tests.shape_infer.rules.runs import observe

COMMAND = Path(__file__).parents[3] / "build/dev/bin/preshape-torchscript"
SAMPLE = ["llama", "bert", "timm/test_resnet"]
# PyTorch cannot save a trace of BLOOM, whose activation is an autograd.Function.
SAVABLE = [name for name in architectures.ARCHITECTURES if name != "bloom"]
NAMES = SAVABLE if os.environ.get("ALL_ARCHITECTURES") else SAMPLE

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def preshape(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        # Any build of the command shows a plan, and the plain one starts faster.
        program = COMMAND if arguments[0] == "plan" else COMMAND.with_name("preshape")
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert (done.returncode > 0) if fails else (done.returncode == 0), done.stderr
        return done.stderr if fails else done.stdout

    return run


def boundaries(preshape, inputs):
    shapes = [f"--input={'x'.join(map(str, tensor.shape))}" for tensor in inputs]
    shown = json.loads(preshape("show", "plan.json", "--json", *shapes))["boundaries"]
    return [[[t["shape"], t["dtype"], t["requires_grad"]] for t in boundary] for boundary in shown]


class Watcher(TorchFunctionMode):
    """Keeps the type of each tensor that a run has been given, used or made so far."""

    def __init__(self, inputs):
        super().__init__()
        self.seen = [observe(tensor) for tensor in inputs]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        leaves = tree_leaves((args, result))
        self.seen += [observe(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return result


def watch(model, blocks, inputs):
    """For each block, the type of its first input, and those of all the tensors before it."""
    found = {}
    watcher = Watcher(inputs)

    def note(module, args, kwargs):
        found.setdefault(module, (observe(tree_leaves((args, kwargs))[0]), list(watcher.seen)))

    modules = [model.get_submodule(block) for block in blocks]
    hooks = [module.register_forward_pre_hook(note, with_kwargs=True) for module in modules]
    with watcher:
        model(*inputs)
    for hook in hooks:
        hook.remove()
    return [found[module] for module in modules]


@pytest.mark.parametrize("name", NAMES)
def test_architectures_cut_at_every_block(name, preshape):
    model, blocks = architectures.build(name), architectures.prepare(name)[1]["blocks"]
    traced, *others = [
        [
            tensor
            for tensor, _ in architectures.make_inputs(
                architectures.ARCHITECTURES[name][0], *size
            ).values()
        ]
        for size in architectures.SIZES
    ]
    trace(model, tuple(traced), check_trace=False).save("model.pt")
    preshape("plan", "model.pt", "--split", ",".join(blocks), "-o", "plan.json")
    for inputs in others:
        real = watch(model, blocks, inputs)
        for planned, (received, earlier) in zip(boundaries(preshape, inputs), real, strict=True):
            assert received in planned
            assert [tensor for tensor in planned if tensor not in earlier] == []


class Sizes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(6, 8)
        self.second = torch.nn.ReLU()

    def forward(self, x):
        batch, length, _ = x.shape
        left, right = self.first(x).chunk(2, -1)
        kept = (left * right / length)[:, : length // 2 + 1].to(torch.float64)
        return self.second(kept.reshape(batch * 2, -1))


def test_arithmetic_on_sizes_stays_symbolic(preshape):
    traced = trace(Sizes(), torch.randn(3, 10, 6))
    traced.save("model.pt")
    preshape("plan", "model.pt", "--split", "second", "-o", "plan.json")
    for x in (torch.randn(1, 7, 6), torch.randn(5, 24, 6)):
        assert boundaries(preshape, [x]) == [[observe(traced(x))]]
    assert "x_dim2" in preshape("show", "plan.json", "--input=3x10x7", fails=True)


def test_an_archive_with_no_example_inputs(preshape):
    script(Sizes()).save("model.pt")
    assert "no example inputs" in preshape("plan", "model.pt", "--stages", "2", fails=True)


def test_a_scripted_loop_is_named(preshape):
    def loop(x: torch.Tensor) -> torch.Tensor:
        for _ in range(x.size(0)):
            x = x + 1
        return x

    scripted = script(loop)
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU())
    model[1].forward = lambda x: scripted(x)
    trace(model, torch.randn(3)).save("model.pt")
    assert "prim::Loop" in preshape("plan", "model.pt", "--split", "1", fails=True)


def test_a_damaged_archive(preshape):
    trace(Sizes(), torch.randn(3, 10, 6)).save("model.pt")
    Path("model.pt").write_bytes(Path("model.pt").read_bytes().replace(b"\x80\x02c", b"\x80\x02?"))
    message = preshape("plan", "model.pt", "--split", "second", fails=True)
    assert "cannot read model.pt" in message
    assert message.count("\n") == 1
