"""The plugin on NCCL. With fewer GPUs than ranks, ranks share one and talk over loopback."""

import preshape
import pytest
import torch
import torch.distributed as dist

from tests.plugin.ranks import run, values
from tests.plugin.trainer import Trainer, data, layers

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def train(schedule, stages):
    rank = dist.get_rank()
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    preshape.enable(strict=True)
    trainer = Trainer(layers(*[None] * stages), schedule, device=device)
    trainer.step(data())
    connecting = trainer.counts["extra_messages"]
    trainer.step(data(12, 9))
    trainer.step(data(8, 3))
    assert trainer.counts["extra_messages"] == connecting
    return trainer.counts["extra_forwards"]


@pytest.mark.parametrize(
    ("schedule", "stages"),
    [("GPipe", 2), ("1F1B", 2), ("Interleaved1F1B", 4), ("ZBVZeroBubble", 4)],
)
def test_each_stage_is_primed_once_and_trains_with_changing_shapes(schedule, stages):
    assert values(run(2, train, schedule, stages, backend="nccl")) == [stages // 2] * 2
