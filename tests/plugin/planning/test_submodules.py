"""A stage has the model's modules, modes and weights."""

import copy
import pickle
import warnings

import preshape
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from examples.train import load_model
from tests.plugin.planning.checks import check_training, export
from tests.plugin.planning.test_stage_module import Net, Tied
from tests.plugin.ranks import run


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, 12), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.drop, self.rate = nn.Dropout(rate), rate

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = self.up(x).view(rows, length, -1, 3, 2).transpose(1, 2).unbind(3)
        rate = self.rate if self.training else 0.0
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=rate)
        y = self.down(mixed.transpose(1, 2).reshape(rows * length, -1))
        y = nn.functional.dropout(self.drop(self.norm(y)), self.rate, self.training)
        return x + y.view(rows, length, 4) * torch.tensor([1.0, 2.0, 3.0, 4.0])


class Model(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.layers = nn.ModuleList(Block(rate) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def halves(model, decomposed=False):
    program = export(copy.deepcopy(model), torch.randn(2, 3, 4))
    program = program.run_decompositions() if decomposed else program
    plan = preshape.plan(program, split=["layers.2"])
    return [preshape.stage_module(program, plan, index) for index in (0, 1)]


def assert_alike(stages, model):
    x = torch.randn(5, 7, 4, requires_grad=True)
    torch.manual_seed(1)
    ours = stages[1](*stages[0](x))
    torch.manual_seed(1)
    torch.testing.assert_close(ours, model(x))
    state = model.state_dict()
    for stage in stages:
        torch.testing.assert_close(stage.state_dict(), {k: state[k] for k in stage.state_dict()})


def test_identical_blocks_share_one_compilation_and_hooks_see_the_hidden_state():
    model, graphs, seen = Model(), [], []
    stages = halves(model)

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    for block in (*stages[0].layers, *stages[1].layers):
        block.compile(backend=backend, fullgraph=True)
    assert_alike(stages, model)
    assert len(graphs) == 1
    first, _ = halves(model)
    first.layers[1].register_forward_hook(
        lambda _, args, out: seen.append((args[0].shape, out.shape))
    )
    first(torch.randn(5, 7, 4))
    assert seen == [((5, 7, 4), (5, 7, 4))]
    assert [type(first.layers[0]).__name__, type(first.layers[0].up)] == ["Block", nn.Linear]
    with pytest.raises(IndexError, match="has items 0, 1, and not 2"):
        first.layers[2]


def tensor_parallel():
    model = Model()
    stages, mesh = halves(model), init_device_mesh("cpu", (2,))
    for stage in stages:
        for block in stage.layers:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    x = torch.randn(5, 7, 4)
    torch.testing.assert_close(stages[1](*stages[0](x)), model(x))
    assert stages[0].layers[0].up.weight.to_local().shape == (6, 4)


def test_a_tensor_parallel_plan_applies_by_the_original_names():
    run(2, tensor_parallel)


def llama_with_shared_keys():
    model, ids = load_model(None), torch.randint(1024, (3, 5))
    program, mesh = export(model, ids), init_device_mesh("cpu", (2,))
    plan, expected = preshape.plan(program, ["lm.model.layers.2"]), model(ids)
    stages = [preshape.stage_module(program, plan, index) for index in (0, 1)]
    styles = {f"{name}_proj": ColwiseParallel() for name in "qkv"} | {"o_proj": RowwiseParallel()}
    for block in (block for stage in stages for block in stage.lm.model.layers):
        parallelize_module(block.self_attn, mesh, styles)
    torch.testing.assert_close(stages[1](*stages[0](ids)), expected)


def test_a_number_of_heads_that_the_export_built_in_follows_the_shard():
    run(2, llama_with_shared_keys)


def twice(m, x):
    first = m.a(m.a(x))
    with torch.no_grad():
        frozen = m.b(first)
    return m.c(torch.cond(x.sum() > 0, torch.sin, torch.cos, (first,)) + frozen + m.b.bias)


def test_modules_in_regions_and_modules_that_run_twice_are_called():
    model, calls = Net(twice), []
    program = export(model, torch.randn(2, 3, 4))
    first, _ = check_training(model, program, preshape.plan(program, ["c"]), torch.randn(5, 7, 4))
    for name, module in first.named_children():
        module.register_forward_hook(lambda *_, name=name: calls.append(name))
    first(torch.randn(5, 7, 4))
    assert calls == ["a", "a", "b"]


def test_a_stage_can_be_copied_and_pickled_and_its_names_stay_text():
    odd = "it's \\ \"odd\"\n__import__('os')"
    model = nn.Sequential()
    for name in ("class", odd, "é", "3"):
        model.add_module(name, nn.Sequential(nn.Linear(4, 4), nn.GELU("tanh")))
    program = export(model, torch.randn(2, 3, 4))
    plan = preshape.plan(program, split=["é"])
    stages = [preshape.stage_module(program, plan, index) for index in (0, 1)]
    assert_alike(pickle.loads(pickle.dumps(copy.deepcopy(stages))), model)


@pytest.mark.parametrize("decomposed", [False, True])
def test_modes_switch_dropout_attention_dropout_and_batch_norm(decomposed):
    model = Model(0.3)
    stages = halves(model, decomposed)
    for mode in (False, True, False):
        with warnings.catch_warnings(action="error"):
            for module in (*stages, model):
                module.train(mode)
        assert_alike(stages, model)


def test_each_module_starts_in_the_mode_of_its_export():
    model = Model(0.3)
    model.layers[1].norm.eval()
    stages = halves(model)
    assert_alike(stages, model)
    stages = halves(model.eval())
    assert not stages[0].training
    assert_alike(stages, model)
    with pytest.warns(UserWarning, match=r"train\(\) cannot switch all of layers.0 .*attention"):
        stages[0].train()


def jittered(m, x):
    return m.c(m.b(m.a(x) + torch.randn_like(x) if m.training else m.a(x)))


def test_noise_that_evaluation_cannot_turn_off_is_named():
    program = export(Net(jittered), torch.randn(2, 3, 4))
    stage = preshape.stage_module(program, preshape.plan(program, ["b"]), 0)
    with pytest.warns(UserWarning, match=r"\.py:\d+\): it still draws random"):
        stage.eval()


class Tabled(Tied):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.tensor([3, 2, 1, 0]), persistent=False)
        self.register_buffer("kept", torch.tensor([True, False, True, True]), persistent=False)

    def forward(self, ids):
        return super().forward(self.order[ids] * self.kept[ids]) * torch.tensor(2.0, device="cpu")


@pytest.fixture
def from_meta(tmp_path):
    with torch.device("meta"):
        program = export(Tabled(), torch.zeros(2, 3, dtype=torch.long))
    torch.export.save(program, tmp_path / "model.pt2")
    plan = preshape.plan(tmp_path / "model.pt2", split=["head"])
    return [preshape.stage_module(tmp_path / "model.pt2", plan, index) for index in (0, 1)]


@pytest.mark.parametrize("kind", ["safetensors", "distributed"])
def test_stages_from_meta_load_their_weights_and_refuse_unfilled_buffers(kind, from_meta, tmp_path):
    model, ids = Tabled(), torch.randint(4, (3, 5))
    state = {f"net.{name}": p.detach() for name, p in model.named_parameters()}
    if kind == "safetensors":
        save_file(state, tmp_path / "model.safetensors")
    else:
        dcp.save(state, checkpoint_id=tmp_path)
    first, last = from_meta
    with pytest.raises(preshape.Error, match="to_empty"):
        preshape.load_weights(first, tmp_path)
    with pytest.raises(preshape.Error, match=r"has no middle.weight; if it is net.middle.weight"):
        preshape.load_weights(first.to_empty(device="cpu"), tmp_path)
    for stage in from_meta:
        preshape.load_weights(stage.to_empty(device="cpu"), tmp_path, "net.{}".format)
    with pytest.raises(preshape.Error, match="buffer order, kept,"):
        first.double().float()(ids)
    first.order.data.copy_(model.order)
    with pytest.raises(preshape.Error, match="buffer kept,"):
        first(ids)
    first.kept = model.kept
    torch.testing.assert_close(last(*first(ids)), model(ids))


def test_a_bias_that_its_parent_module_also_holds_is_found_under_that_name(tmp_path):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 3)))
        model[1].bias = model[1][0].bias
        program = export(model, torch.randn(2, 5, 4))
    last = preshape.stage_module(program, preshape.plan(program, ["1"]), 1).to_empty(device="cpu")
    save_file(
        {"1.0.weight": torch.zeros(3, 4), "1.bias": torch.ones(3)}, tmp_path / "a.safetensors"
    )
    preshape.load_weights(last, tmp_path)
    assert last(torch.randn(2, 5, 4)).eq(1).all()


def test_a_checkpoint_that_does_not_fit_is_refused(from_meta, tmp_path):
    last = from_meta[1].to_empty(device="cpu")
    with pytest.raises(preshape.Error, match="no folder of"):
        preshape.load_weights(last, tmp_path)
    save_file({"head.weight": torch.ones(5, 4)}, tmp_path / "model.safetensors")
    with pytest.raises(preshape.Error, match=r"head.weight is \[5, 4\] in .* but \[4, 4\] here"):
        preshape.load_weights(last, tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(preshape.Error, match="cannot read"):
        preshape.load_weights(last, tmp_path)
