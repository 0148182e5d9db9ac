"""What only a real GPU shows: transformers models, autocast, its random numbers, FSDP2 and DDP."""

from contextlib import nullcontext
from functools import partial

import preshape
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.plugin import models
from tests.plugin.ranks import run, values
from tests.plugin.test_composition import feed_forward, gradients, parallelize
from tests.plugin.test_devices import GPU
from tests.plugin.trainer import WIDTH, Layer, Trainer, boundaries, data, own_device, state_of

pytestmark = GPU


def transformer(name, autocast):
    preshape.enable(strict=True)
    tolerance = {"rtol": 2e-2, "atol": 2e-2} if autocast else {"rtol": 1e-3, "atol": 1e-4}
    trainer = Trainer(getattr(models, name)(), device=own_device(), tolerance=tolerance)
    context = partial(torch.autocast, "cuda", torch.bfloat16) if autocast else nullcontext
    for length in (6, 9, 7, 12):
        kwargs = {"decoder_ids": models.tokens(8, length + 1).cuda()} if name == "t5" else {}
        trainer.step(models.tokens(8, length), context=context, **kwargs)


@pytest.mark.parametrize(
    ("name", "autocast"), [("llama", True), ("qwen3_moe", False), ("t5", False)]
)
def test_a_model_on_the_gpu_is_traced_and_forecast_rightly(name, autocast, tmp_path):
    run(3, transformer, name, autocast, backend="nccl", PRESHAPE_REPORT=tmp_path)
    for rank in (0, 1):
        assert boundaries(tmp_path, "state", rank)[-1] == "inferred"
        assert not any(boundaries(tmp_path, "corrections", rank))


def with_dropout(enabled):
    if enabled:
        preshape.enable(strict=True)
    device = own_device()
    trainer = Trainer(models.gpt2(dropout=0.2), device=device)
    inputs, target = models.tokens(8, 6).to(device), torch.zeros(8, device=device)
    if not enabled:
        # Before 2.12, PyTorch's own round draws random numbers. It is kept out of the comparison.
        with torch.random.fork_rng([device]):
            trainer.run(inputs, target=target)
        trainer.stages[0].submod.zero_grad()
    losses = [loss.item() for _ in range(3) for loss in trainer.run(inputs, target=target)]
    state = [tensor.tolist() for tensor in state_of(trainer.stages[0].submod)]
    return torch.cuda.get_rng_state().tolist(), losses, state


def test_priming_leaves_the_random_numbers_of_the_gpu_as_under_stock():
    stock, ours = (values(run(3, with_dropout, on, backend="nccl")) for on in (False, True))
    assert len(set(stock[2][1])) == 12
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-6)


def two_by_two(kind, enabled):
    if enabled:
        preshape.enable(strict=True)
    device = own_device()
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("pp", "inner"))
    modules = [
        Layer(feed_forward, down=torch.nn.Linear(WIDTH, WIDTH), last=last) for last in (False, True)
    ]
    wrap = partial(parallelize, kind, mesh["inner"])
    trainer = Trainer(modules, group=mesh.get_group("pp"), wrap=wrap, device=device)
    torch.manual_seed(0 if kind == "tensor_local" else dist.get_rank() % 2)
    batches = [data(8, 6).to(device) for _ in range(2)]
    target = torch.zeros(8, device=device)
    losses = [loss.item() for batch in batches for loss in trainer.run(batch, target=target)]
    return losses, gradients(trainer)


@pytest.mark.parametrize("kind", ["fsdp", "ddp", "tensor_local"])
def test_shared_stages_get_the_gradients_of_stock(kind, tmp_path):
    stock = values(run(4, two_by_two, kind, False, backend="nccl"))
    ours = values(run(4, two_by_two, kind, True, backend="nccl", PRESHAPE_REPORT=tmp_path))
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-6)
    assert boundaries(tmp_path, "state") == ["inferred"] * 2
