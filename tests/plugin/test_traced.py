"""Stages from torch.distributed.pipelining.pipeline()."""

import copy

import preshape
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, SplitPoint, pipeline

from tests.plugin.ranks import launch, logs, run
from tests.plugin.trainer import WIDTH, data, loss_of


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.kind = kind

    def forward(self, x):
        first, positive = self.a(x), x > 0
        if self.kind == "skip":
            return self.c(self.b(first)) * (first > 0).logical_and(positive)
        second = self.b(first) * positive
        return self.c(second / x.shape[1] if self.kind == "sized" else second)


def train(kind, lengths, **options):
    preshape.enable(**options)
    model, rank = Model(kind), dist.get_rank()
    whole = copy.deepcopy(model)
    pipe = pipeline(model, (data(2, 5),), split_spec=dict.fromkeys("bc", SplitPoint.BEGINNING))
    stage = pipe.build_stage(rank, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=loss_of)
    for length in lengths:
        x, target = data(8, length), torch.randn(8)
        stage.submod.zero_grad()
        whole.zero_grad()
        schedule.step(*[x][rank:], target=target)
        loss_of(whole(x), target).backward()
    for name, parameter in stage.submod.named_parameters() if kind == "chain" else ():
        torch.testing.assert_close(parameter.grad, whole.get_parameter(name).grad)


def strictly(kind, lengths):
    train(kind, lengths, strict=True)


@pytest.mark.parametrize("prime", [0, 1])
def test_a_chain_of_stages_takes_new_lengths(prime):
    assert "warn" not in logs(run(3, strictly, "chain", [5, 9, 3], PRESHAPE_PRIME=prime))


def test_a_size_that_the_graph_has_built_in_is_named():
    log = logs(run(3, train, "sized", [5, 9, 3]))
    assert log.count("is given a size of 9, but pipeline() traced it with 5, which aten.div") == 1


def test_a_tensor_that_skips_a_stage_is_the_reason_given():
    for outcome in launch(3, strictly, "skip", [5]):
        assert "stage 2 from pipeline() takes a tensor of stage 0" in outcome.error
