"""Cuts where a careless split would train wrongly."""

import json

import preshape
import pytest
import torch
from torch import nn

from tests.plugin.planning.checks import check_training, export


class Net(nn.Module):
    """Three layers around a forward that each test supplies."""

    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("count", torch.ones(4))
        self.run = run

    def forward(self, x):
        return self.run(self, x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.middle = nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.embed(ids) + torch.arange(4, device=ids.device)
        with torch.no_grad():
            scale = torch.ones(4, device=ids.device) * hidden.mean()
        return self.head(self.middle(hidden) * scale + torch.ones(4, device=ids.device))


def skip(m, x):
    first = m.a(x)
    return m.c(m.b(first)) + first + x


def noise(m, x):
    mask = torch.rand(x.shape)
    return m.c(m.b(m.a(x) * mask)) * mask


def table(m, x):
    angles = torch.arange(x.shape[1]).float()[:, None] * m.count
    return m.c(m.b(m.a(x) * angles.cos())) * angles.sin()


def filled(m, x):
    out = torch.zeros(x.shape)
    out[..., :2] = m.a(x)[..., :2]
    return m.c(m.b(x)) + out


def filled_late(m, x):
    out = x * 0
    hidden = m.b(m.a(x))
    out[..., :2] = hidden[..., :2]
    return m.c(hidden) + out


def pooled(m, x):
    length = x.shape[1]
    return m.c(m.b(m.a(x).mean(1)))[:, None] * torch.arange(length + 1)[:, None]


def flattened(m, x):
    rows, length = x.shape[:2]
    return m.c(m.b(m.a(x).flatten(0, 1))).view(rows, length, 4)


def residual(m, x):
    first = m.a(x)
    first += m.b(x)
    return m.c(first)


def transposed(m, x):
    first = m.a(x).transpose(0, 1)
    return m.c(m.b(x)).flatten() + first.transpose(0, 1).view(-1)


def regions(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        low = m.a(x)
    with torch.no_grad():
        frozen = x * 2
    top, bottom = low.float().chunk(2, -1)
    return {"y": m.c(m.b(frozen)), "rest": [top * bottom]}


def sliced(m, x):
    first = m.a(x)
    with torch.no_grad():
        frozen = first[:, :, :] * 2
    wide = first[:, :, None, :].expand(-1, -1, 2, -1)
    return m.c(m.b(wide[:, :, ::2, :].sum(2) + first[:, :, 1:][:, :, 0, None] + frozen))


def routed(m, x):
    first = m.a(x)
    chosen = first[first[..., 0] > 0]
    return m.c(x + m.b(chosen).sum())


def aliased(m, x):
    first = m.a(x)
    part = first[..., :2]
    part += m.b(x)[..., :2]
    return m.c(first)


def counted(m, x):
    m.count.add_(1)
    return m.c(m.b(m.a(x)) + m.count)


def within(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        x = m.b(m.a(x))
    return m.c(x.float())


@pytest.mark.parametrize(
    ("run", "sent"),
    [
        (skip, [2, 3]),
        (noise, [2, 2]),
        (table, [1, 1]),
        (filled, [2, 2]),
        (filled_late, [2, 2]),
        (pooled, [2, 2]),
        (flattened, [2, 2]),
        (residual, [2, 1]),
        (transposed, [2, 2]),
        (regions, [3, 3]),
        (sliced, [1, 1]),
    ],
)
def test_stages_train_as_the_model_does(run, sent):
    model = Net(run)
    program = export(model, torch.randn(2, 3, 4))
    plan = preshape.plan(program, split=["b", "c"], rules_only=True)
    assert [len(boundary) for boundary in plan.boundaries((5, 7, 4))] == sent
    check_training(model, program, plan, torch.randn(5, 7, 4))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (routed, r"depends on data, through aten.index.*test_stage_module.py.*works is c"),
        (aliased, r"linear and slice.* may share memory, which aten.add_.*works is c"),
        (counted, r"count is updated in place.*works is c"),
        (within, r"begins inside an autocast.*works is c"),
    ],
)
def test_a_cut_that_would_be_wrong_is_refused(run, message):
    model = Net(run)
    program = export(model, torch.randn(2, 3, 4))
    with pytest.raises(preshape.Error, match=message):
        preshape.plan(program, split=["b"])
    check_training(model, program, preshape.plan(program, split=["c"]), torch.randn(5, 7, 4))


@pytest.mark.parametrize("functional", [False, True])
def test_running_statistics_are_updated(functional):
    layers = [nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Conv1d(3, 3, 3, 2)]
    model = nn.Sequential(*layers, nn.BatchNorm1d(3))
    program = export(model, torch.randn(2, 3, 9), dims=(0, 2))
    if functional:
        program = program.run_decompositions()
    check_training(model, program, preshape.plan(program, ["2", "4"]), torch.randn(4, 3, 12))


def test_a_stage_holds_its_own_weights_under_their_names():
    model = Tied()
    program = export(model, torch.randint(4, (2, 3)))
    plan = preshape.plan(program, split=["middle", "head"])
    stages = check_training(model, program, plan, torch.randint(4, (3, 5)))

    names = ["embed.weight", "middle.weight", "head.weight"]
    assert [list(stage.state_dict()) for stage in stages] == [[name] for name in names]
    for stage, name in zip(stages, names, strict=True):
        assert stage.get_parameter(name) is model.get_parameter(name)
    assert plan.tied == [{"names": ["embed.weight", "head.weight"], "stages": [0, 2]}]
    assert [stage._preshape_tied for stage in stages] == [
        [("embed.weight", [0, 2])],
        [],
        [("head.weight", [0, 2])],
    ]


def test_a_stage_does_not_pay_for_slices_that_take_everything():
    model = Net(lambda m, x: m.c(m.b(m.a(x)[:, :, None, :].expand(-1, -1, 2, -1).sum(2))))
    program = export(model, torch.randn(2, 3, 4))
    assert torch.ops.aten.slice.Tensor in [node.target for node in program.graph.nodes]
    stage = preshape.stage_module(program, preshape.plan(program, split=["b"]), 0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        stage(torch.randn(5, 7, 4))[0].sum().backward()
    called = {event.name for event in profile.events()}
    assert "aten::expand" in called
    assert not called & {"aten::slice", "aten::slice_backward"}


def test_a_stage_follows_its_device():
    ids = torch.randint(4, (2, 3))
    with torch.device("meta"):
        program = export(Tied(), ids.to("meta"))
    plan = preshape.plan(program, stages=2)
    first, last = (preshape.stage_module(program, plan, i).to_empty(device="cpu") for i in (0, 1))
    for parameter in (*first.parameters(), *last.parameters()):
        nn.init.ones_(parameter)
    assert last(*first(ids)).device.type == "cpu"


def test_a_plan_from_a_file_cuts_the_loaded_program(tmp_path):
    model, x = Net(regions), torch.randn(2, 3, 4)
    torch.export.save(export(model, x), tmp_path / "model.pt2")
    plan = preshape.plan(tmp_path / "model.pt2", split=["b"])
    loaded = torch.export.load(tmp_path / "model.pt2")
    first, last = (preshape.stage_module(loaded, plan, i) for i in (0, 1))
    torch.testing.assert_close(last(*first(x=x)), model(x))


def test_freezing_after_the_trace_counts():
    model = Net(residual)
    program = export(model, torch.randn(2, 3, 4))
    model.a.requires_grad_(False)
    plan = preshape.plan(program, split=["b"])
    assert not any(entry["gradient"] for entry in plan.boundaries((2, 3, 4))[0])


def test_a_plan_that_does_not_fit_is_refused():
    program, other = (export(Net(run), torch.randn(2, 3, 4)) for run in (skip, noise))
    plan = preshape.plan(program, split=["b"])
    with pytest.raises(preshape.Error, match="another model"):
        preshape.stage_module(other, plan, 0)
    with pytest.raises(preshape.Error, match="no stage 2"):
        preshape.stage_module(program, plan, 2)
    edited = json.loads(plan.to_json())
    del edited["boundaries"][0][0]
    with pytest.raises(preshape.Error, match=r"stage 1 .* needs x, which the boundary"):
        preshape.stage_module(program, preshape.Plan.from_json(json.dumps(edited)), 0)
    with pytest.raises(preshape.Error, match=r"torch\.export\.export returns, but got a Net"):
        preshape.plan(Net(skip), stages=2)
