"""Real libraries whose layers keep state, primed, against stock PyTorch."""

import importlib.util

import preshape
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from transformers import LlamaConfig, LlamaModel, StaticCache

from tests.plugin import models
from tests.plugin.ranks import logs, run, values
from tests.plugin.trainer import one_microbatch

WIDTH = 64
CPU = torch.device("cpu")


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def with_lora(layer):
    import peft

    class Block(nn.Module):
        is_loaded_in_8bit = type(layer).__name__ == "Linear8bitLt"
        is_loaded_in_4bit = not is_loaded_in_8bit

        def __init__(self):
            super().__init__()
            self.proj = layer

        def forward(self, x):
            return self.proj(x).float().tanh()

    layer.load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict())
    config = peft.LoraConfig(r=4, target_modules=["proj"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, Block().to("cpu"))


def eight_bits():
    import bitsandbytes

    return with_lora(bitsandbytes.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False))


def four_bits():
    import bitsandbytes

    return with_lora(bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4"))


def quantisation_aware():
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    module = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    activations = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    # These scales are found in the first forward, and kept.
    weights = IntxFakeQuantizeConfig(torch.int4, group_size=32, is_dynamic=False)
    quantize_(
        module, QATConfig(activation_config=activations, weight_config=weights, step="prepare")
    )
    return module


def train(make, enabled):
    if enabled:
        preshape.enable(prime=1)
    rank, module, calls = dist.get_rank(), make(), []
    module.register_forward_pre_hook(lambda *_: calls.append(None))
    stage = PipelineStage(module, rank, 2, CPU)
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD([p for p in module.parameters() if p.requires_grad], 0.5)
    history = []
    for inputs, target in torch.randn(3, 2, 4, 6, WIDTH):
        losses = []
        schedule.step(*[inputs][rank:], target=target, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        history += [loss.item() for loss in losses]
    return history, len(calls)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(eight_bits, marks=needs("bitsandbytes", "peft")),
        pytest.param(four_bits, marks=needs("bitsandbytes", "peft")),
        pytest.param(quantisation_aware, marks=needs("torchao")),
    ],
)
def test_quantised_layers_give_the_losses_of_stock(make):
    stock = values(run(2, train, make, False))
    # The first start learns the boundary, if it cannot be traced, so the second primes both stages.
    for _ in range(2):
        outcomes = run(2, train, make, True)
        assert outcomes[1].value[0] == stock[1][0] and "could not be primed" not in logs(outcomes)
    assert values(outcomes) == stock


def decode_with_a_static_cache(enabled):
    if enabled:
        preshape.enable()
    config = LlamaConfig(**models.SIZES | {"num_hidden_layers": 2})
    rank, cache = dist.get_rank(), StaticCache(config=config, max_cache_len=16)
    module = models.CachedPart(LlamaModel(config), [rank])
    module.model.layers[0].mlp.compile(backend="eager")
    hidden = torch.empty(2, 4, 32)
    shapes = {"input_args": hidden if rank else models.tokens(2, 4), "output_args": hidden}
    schedule = ScheduleGPipe(PipelineStage(module, rank, 2, CPU, **shapes), 1)
    with torch.no_grad():
        outputs = [schedule.step(*[models.tokens(2, 4)][rank:], cache=cache) for _ in range(3)]
    return int(cache.get_seq_length()), outputs[-1].tolist() if rank else None


@one_microbatch
def test_a_static_cache_under_declared_shapes_advances_as_under_stock():
    stock = values(run(2, decode_with_a_static_cache, False))
    assert stock[0][0] == 12 and values(run(2, decode_with_a_static_cache, True)) == stock
