"""Kinds of stage that tracing must handle, and leave as it found them."""

import ctypes
import functools
import gc
import operator
import os
from functools import partial
from pathlib import Path

import preshape
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils.checkpoint import checkpoint

from tests.plugin.ranks import launch, logs, run
from tests.plugin.trainer import (
    WIDTH,
    Layer,
    Trainer,
    assert_no_round,
    boundaries,
    data,
    layers,
    stage_of,
    traces,
)

TABLES = {}


@functools.cache
def small_table():
    return torch.linspace(0, 1, WIDTH)


@functools.cache
def large_table():
    return torch.linspace(0, 1, 100_000)


def memoised(layer, x):
    if "large" not in TABLES:
        TABLES["large"] = torch.linspace(1, 2, 100_000)
    return layer.map(x) * small_table() + large_table()[:WIDTH] + TABLES["large"][-WIDTH:]


def stateful(layer, x):
    layer.history.append(x.shape[1])
    layer.seen = layer.seen + x.detach().mean()
    if layer.lazy is None:
        layer.lazy = torch.ones(WIDTH).cumsum(0)
    noise = torch.rand(WIDTH, generator=layer.generator)
    hidden = layer.norm(layer.map(x).transpose(1, 2)).transpose(1, 2)
    return hidden * layer.lazy / len(layer.history) + layer.seen + noise


def routed(layer, x):
    rows = x.reshape(-1, WIDTH)
    chosen = rows[:, 0] > 0
    result = torch.zeros(rows.shape)
    result[chosen] = layer.map(rows[chosen])
    return result.reshape(x.shape)


@torch.library.custom_op("preshape_tests::twice_as_long", mutates_args=())
def twice_as_long(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy().repeat(2, axis=1))


twice_as_long.register_fake(lambda x: x.new_empty(x.shape[0], 2 * x.shape[1], x.shape[2]))


def adapted():
    layer = Layer(lambda s, x: s.map(x) + s.up(s.down(x)))
    layer.requires_grad_(False)
    layer.down, layer.up = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)
    return layer


def compiled():
    layer = Layer()
    layer.map = torch.compile(layer.map, backend="aot_eager")
    return layer


def channels_last(layer, x):
    return layer.map(x)[:, None].repeat(1, 3, 1, 1).contiguous(memory_format=torch.channels_last)


KINDS = {
    "transposed": lambda: (lambda s, x: s.map(x).mT, lambda s, x: s.map(x.mT)),
    "sliced": lambda: (lambda s, x: s.map(x)[:, ::2], None),
    "expanded": lambda: (lambda s, x: s.map(x)[:, :1].expand(x.shape), None),
    "expanded_gradient": lambda: (None, lambda s, x: s.map(x.sum(1, keepdim=True))),
    "channels_last": lambda: (channels_last, None),
    "several_dtypes": lambda: (
        lambda s, x: (s.map(x), x.argmin(-1), x < 0, s.map(x).sum(), s.map(x).double()),
        lambda s, x, index, mask, total, _unused: s.map(x * mask) + index[..., None] * total,
    ),
    "padded": lambda: (lambda s, x: nn.functional.pad(s.map(x), (0, 0, 0, -x.shape[1] % 3)), None),
    "branch_on_length": lambda: (lambda s, x: s.map(x if x.shape[1] < 7 else x[:, :3]), None),
    "memoised_tables": lambda: (memoised, None),
    "state": lambda: (
        Layer(
            stateful,
            history=[],
            seen=torch.zeros(()),
            lazy=None,
            norm=nn.BatchNorm1d(WIDTH),
            generator=torch.Generator(),
        ),
        None,
    ),
    "routed_by_data": lambda: (routed, None),
    "custom_operator": lambda: (lambda s, x: s.map(twice_as_long(x)), None),
    "checkpointed": lambda: (lambda s, x: checkpoint(s.map, x, use_reentrant=False), None),
    "lora": lambda: (adapted(), adapted()),
    "compiled": lambda: (compiled(), None),
}


def train(kind):
    preshape.enable(strict=True, prime=0)
    trainer = Trainer(layers(*KINDS[kind]()))
    for length in (5, 6, 4, 9, 11):
        trainer.step(data(8, length))
    if kind in ("memoised_tables", "state"):
        gc.collect()
        assert not [item for item in gc.get_objects() if type(item) is FakeTensor]
    return trainer.counts


@pytest.mark.parametrize("kind", KINDS)
def test_kind(kind, tmp_path):
    outcomes = run(2, train, kind, PRESHAPE_REPORT=tmp_path)
    assert boundaries(tmp_path, "state") == ["inferred"] * 5
    assert boundaries(tmp_path, "headers") == boundaries(tmp_path, "corrections") == [0] * 5
    assert_no_round(outcomes)
    assert 2 <= traces(outcomes)[0] <= 4


def mixed_precision():
    preshape.enable(strict=True)
    trainer = Trainer(layers(None, None))
    trainer.step(data(), context=partial(torch.autocast, "cpu", cache_enabled=False))
    trainer.step(data())
    return trainer.counts


def test_autocast_can_start_and_stop():
    assert_no_round(run(2, mixed_precision))


def keywords():
    def cut(layer, x, *, weights, keep, side):
        x = layer.map(x) * weights
        return x[:, :keep] if side == "left" else x[:, keep:]

    preshape.enable(strict=True)
    trainer = Trainer(layers(cut, lambda s, x, **_: s.map(x)))
    for keep, side in [(2, "left"), (3, "left"), (4, "left"), (5, "left"), (5, "right")]:
        trainer.step(data(8, 9), weights=torch.rand(8, 9, 1), keep=keep, side=side)
    return trainer.counts


def test_keywords_that_are_not_tensors():
    outcomes = run(2, keywords)
    assert_no_round(outcomes)
    assert traces(outcomes) == [3, 0]


def huge():
    import resource

    from preshape._live.arguments import Arguments
    from preshape._live.trace import Request, trace
    from preshape._nesting import Structure
    from preshape._tensors import TensorType

    def forward(layer, x):
        return (layer.map(x) + torch.zeros(x.shape)) @ torch.ones(WIDTH, 4096)

    kind = TensorType((4096, 16384, WIDTH), torch.float32, True)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    request = Request([kind], Structure(), Arguments((), {}), [[]])
    found = trace(stage_of(Layer(forward)), request)
    assert found["outputs"][0]["shape"] == [4096, 16384, 4096]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 500_000


def test_tracing_allocates_no_activations():
    run(1, huge, backend=None)


def branches(layer, x):
    if x.sum() > 0:
        x = -x
    return layer.map(x)


def pools(layer, x):
    return layer.map(x).mean(1)


def untraceable(function, lengths=(5, 5, 7, 3)):
    """With a plan to save, every step waits for its trace, which makes the outcome repeatable."""
    preshape.enable(save_plan=Path(os.environ["PRESHAPE_CACHE_DIR"] + ".plan"))
    trainer = Trainer(layers(None, function, pools))
    for length in lengths:
        trainer.step(data(8, length))
    return trainer.counts


def test_an_untraceable_stage_is_learnt_with_one_line_and_no_probe(tmp_path):
    outcomes = run(3, untraceable, branches, PRESHAPE_REPORT=tmp_path)
    assert_no_round(outcomes)
    (line,) = [line for line in logs(outcomes).splitlines() if "cannot be traced" in line]
    assert f"test_tracing.py:{branches.__code__.co_firstlineno + 1}" in line
    assert boundaries(tmp_path, "state", 0) == ["inferred"] * 4
    assert boundaries(tmp_path, "state", 1) == ["unknown", "learnt", "unknown", "learnt"]
    warm = run(3, untraceable, branches, (11, 30), PRESHAPE_REPORT=tmp_path)
    assert traces(warm) == [0, 0, 0]
    assert boundaries(tmp_path, "headers", 1)[4:] == [1, 0]
    assert not any(boundaries(tmp_path, "corrections", 1))


def raw_kernel(address, layer, x):
    """Like a Triton kernel or a pybind extension, it bypasses the dispatcher."""
    ones = torch.ones(x.shape)
    offset = torch.empty_like(x)
    ctypes.memmove(address(offset), address(ones), ones.nbytes)
    return layer.map(x + offset)


@pytest.mark.parametrize("address", [operator.methodcaller("data_ptr"), torch.Tensor.data_ptr])
def test_a_raw_kernel_never_gets_the_address_of_a_fake(address):
    outcomes = run(3, untraceable, partial(raw_kernel, address))
    assert "in raw_kernel" in logs(outcomes)
    assert_no_round(outcomes)


def checks_alignment(layer, x):
    aliased = x.data_ptr() == x[0].data_ptr() != layer.map.weight.data_ptr()
    return layer.map(x) if aliased and x.data_ptr() % 4 == 0 else x[:, :1]


def test_alignment_and_aliasing_can_be_checked():
    outcomes = run(3, untraceable, checks_alignment)
    assert_no_round(outcomes)
    assert "cannot be traced" not in logs(outcomes) and traces(outcomes)[1] == 2


def branches_late(layer, x):
    return branches(layer, x) if x.shape[1] == 7 else layer.map(x)


def test_a_stage_that_stops_being_traceable():
    assert_no_round(run(3, untraceable, branches_late))


def test_strict_fails_on_every_rank():
    for outcome in launch(3, untraceable, branches, PRESHAPE_STRICT=1):
        assert "stage 1 cannot be planned: test_tracing.py" in outcome.error


def filters(layer, x):
    return layer.map(x)[:, x[0, :, 0] > 0]


def test_a_boundary_that_depends_on_values_is_bounded(tmp_path):
    outcomes = run(3, untraceable, filters, (40,) * 6, PRESHAPE_REPORT=tmp_path)
    assert_no_round(outcomes)
    assert "output 0 in dimension 1 depends on tensor values" in logs(outcomes)
    assert boundaries(tmp_path, "state", 1) == ["unknown", *["bounded"] * 5]
