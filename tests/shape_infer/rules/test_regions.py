"""Exported programs with nested graphs, mutation and data-dependent sizes, against real runs."""

import pytest
import torch
from preshape._native import Error

from tests.shape_infer.rules.runs import agrees, inferred_values, real_run


@torch.library.custom_op("preshape_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, x])


doubled.register_fake(lambda x: x.new_empty(2 * x.shape[0], x.shape[1]))


class Net(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.linear = torch.nn.Linear(6, 6)
        self.body = body

    def forward(self, x):
        return self.body(self.linear, x)


def no_grad(linear, x):
    hidden = linear(x)
    with torch.no_grad():
        frozen, view = linear(hidden), hidden.t()
        with torch.enable_grad():
            thawed = linear(frozen)
    return frozen + 1, view + 1, thawed + 1


def autocast(linear, x):
    with torch.autocast("cpu", torch.bfloat16):
        lower = linear(x)
        loss = torch.nn.functional.mse_loss(lower, x)
        with torch.autocast("cpu", enabled=False):
            full = linear(x)
    return lower + 1, loss + 1, full + 1


def writes_through_a_view(linear, x):
    out, untouched = x.new_zeros(x.shape[0], 8), x.new_zeros(x.shape[0], 8)
    other_view = out.t()
    out[:, 2:] = linear(x)
    with torch.no_grad():
        untouched[:, 2:] = linear(x)
    return out * 2, other_view * 2, untouched * 2


def branches(linear, x):
    return torch.cond(x.sum() > 0, lambda h: h.sin(), lambda h: h * 2, (linear(x),)) + 1


def branches_on_size(linear, x):
    return torch.cond(x.shape[0] > 8, lambda h: h.sin(), lambda h: h * 2, (linear(x),)) + 1


def splits_by_data(linear, x):
    chosen = (x[:, 0] > 0).sum()
    pieces = x.split(torch.stack([chosen, x.shape[0] - chosen]).tolist())
    return torch.cat([linear(piece) for piece in pieces])


def routes(linear, x):
    rows = torch.nonzero(x[:, 0] > 0)[:, 0]
    return torch.zeros_like(x).index_add(0, rows, linear(x[rows])), x[x > 0]


def computes_sizes(linear, x):
    rows = x.shape[0]
    padded = torch.nn.functional.pad(linear(x), (0, 0, 0, -rows % 4))
    return padded.sum(1), x.new_ones(torch.sym_max(rows, 8), rows // 2 + 1), x[1::3]


def export(body, folder):
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Net(body), (torch.randn(9, 6),), dynamic_shapes=dynamic)
    torch.export.save(program, folder / "model.pt2")
    return program, folder / "model.pt2"


@pytest.mark.parametrize(
    "body", [no_grad, autocast, writes_through_a_view, branches, branches_on_size, computes_sizes]
)
def test_every_value_is_that_of_a_real_run(body, tmp_path):
    program, archive = export(body, tmp_path)
    for rows in (7, 13):
        real = real_run(program, [torch.randn(rows, 6)])
        inferred = inferred_values(archive, [(rows, 6)])
        assert {name: inferred[name] for name in real} == real


def test_sizes_that_depend_on_data_stay_open(tmp_path):
    program, archive = export(routes, tmp_path)
    real = real_run(program, [torch.randn(12, 6)])
    inferred = inferred_values(archive, [(12, 6)])
    assert all(agrees(inferred[name], real[name]) for name in real)
    assert inferred["linear"] == [[None, 6], "float32", True]
    assert inferred["index_add"] == [[12, 6], "float32", True]


def test_pieces_cut_by_data_add_up_again(tmp_path):
    _, archive = export(splits_by_data, tmp_path)
    inferred = inferred_values(archive, [(12, 6)])
    assert inferred["linear"] == [[None, 6], "float32", True]
    assert inferred["cat"] == [[12, 6], "float32", True]


def test_an_operator_with_no_rule_takes_the_recorded_type(tmp_path):
    _, archive = export(lambda linear, x: linear(doubled(x)), tmp_path)
    inferred = inferred_values(archive, [(5, 6)], rules_only=False)
    assert inferred["doubled"] == [[10, 6], "float32", False]
    assert inferred["linear"] == [[10, 6], "float32", True]
    with pytest.raises(Error, match=r"preshape_tests\.doubled.* no rule"):
        inferred_values(archive, [(5, 6)])


def test_autocast_around_the_whole_trace(tmp_path):
    with torch.autocast("cpu", torch.bfloat16):
        program, archive = export(lambda linear, x: linear(linear(x).relu()) + x, tmp_path)
        real = real_run(program, [torch.randn(5, 6)])
    inferred = inferred_values(archive, [(5, 6)], rules_only=False)
    assert real["relu"][1] == "bfloat16"
    assert {name: inferred[name] for name in real} == real
