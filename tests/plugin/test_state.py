"""Wherever stock PyTorch gives the result of one process, so does preshape."""

import random

import preshape
import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from tests.plugin.ranks import logs, run, values
from tests.plugin.state import KINDS, Stateful
from tests.plugin.trainer import WIDTH, data, loss_of

JOBS = 12


def jobs(seed):
    """Each is the habits of two stages, and whether their shapes are declared."""
    draw, kinds = random.Random(seed), list(KINDS)

    def habits():
        first_only = draw.random() < 0.7
        count = draw.randint(1, 2)
        return [
            (draw.choice(kinds), draw.choice(kinds) if first_only else None) for _ in range(count)
        ]

    return [([habits(), habits()], draw.random() < 0.5) for _ in range(JOBS)]


def is_right(habits, declared, compiled):
    def build():
        torch.manual_seed(0)
        return [Stateful(each) for each in habits]

    rank, reference, module = dist.get_rank(), build(), build()[dist.get_rank()]
    if compiled:
        module.map.compile(backend="eager")
    shapes = {
        "input_args": torch.empty(2, 5, WIDTH, requires_grad=rank > 0),
        "output_args": torch.empty(2, 5, WIDTH, requires_grad=True),
    }
    stage = PipelineStage(module, rank, 2, torch.device("cpu"), **(shapes if declared else {}))
    schedule = ScheduleGPipe(stage, 2, loss_fn=loss_of, scale_grads=False)
    for _ in range(2):
        inputs, target = data(4), torch.ones(4)
        schedule.step(*[inputs][rank:], target=target)
        pairs = zip(inputs.chunk(2), target.chunk(2), strict=True)
        for loss in [loss_of(reference[1](reference[0](x)), y) for x, y in pairs]:
            loss.backward()
    return torch.allclose(module.map.weight.grad, reference[rank].map.weight.grad, 1e-4, 1e-6)


def train(cases, enabled, compiled):
    if enabled:
        preshape.enable()
    return [is_right(habits, declared, compiled) for habits, declared in cases]


def verdicts(*arguments):
    return [all(pair) for pair in zip(*values(run(2, train, *arguments)), strict=True)]


@pytest.mark.parametrize("seed", range(3))
def test_state_of_any_kind(seed, tmp_path, monkeypatch):
    cases = jobs(seed)
    stock = verdicts(cases, False, False)
    assert sum(stock) >= JOBS // 2
    for compiled in (False, True):
        monkeypatch.setenv("PRESHAPE_CACHE_DIR", str(tmp_path / str(compiled)))
        for _ in ("cold", "warm"):
            ours = verdicts(cases, True, compiled)
            assert not [case for case, a, b in zip(cases, stock, ours, strict=True) if a and not b]


def test_under_declared_shapes_auto_primes_nothing_and_says_so():
    cases = [([[], [(kind, None)]], True) for kind in KINDS]
    outcomes = run(2, train, cases, True, True)
    assert values(outcomes) == [[True] * len(KINDS)] * 2
    lines = [line for line in logs(outcomes).splitlines() if "not primed" in line]
    assert len(lines) == len(KINDS) and all("PRESHAPE_PRIME=1" in line for line in lines)
