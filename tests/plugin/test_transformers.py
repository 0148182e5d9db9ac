import preshape
import pytest
import torch

from tests.plugin import models
from tests.plugin.ranks import logs, run, values
from tests.plugin.trainer import Trainer, assert_no_round, state_of, traces

SHAPES = [(8, 6), (8, 9), (12, 7), (16, 12), (8, 5)]


def train(name, masked=False):
    preshape.enable(strict=True)
    trainer = Trainer(getattr(models, name)(), tolerance={"rtol": 1e-4, "atol": 1e-5})
    for step, (rows, length) in enumerate(SHAPES):
        inputs, kwargs = models.tokens(rows, length), {}
        if name == "vit":
            inputs = torch.randn(8 + 4 * step, 3, 16, 16)
        elif name == "t5":
            kwargs["decoder_ids"] = models.tokens(rows, length + step + 1)
        elif masked:
            kwargs["attention_mask"] = (torch.arange(length) < length - 1).expand(rows, -1).long()
        trainer.step(inputs, **kwargs)
    return trainer.counts


@pytest.mark.parametrize(
    "name", ["llama", "gemma2", "qwen3_moe", "qwen3_moe_bfloat16", "gpt2", "vit", "t5"]
)
def test_hand_split_model_trains_with_new_shapes_on_each_step(name):
    cold = run(3, train, name)
    assert_no_round(cold)
    assert "traced for each new shape" not in logs(cold)
    assert 0 < max(traces(cold)) < len(SHAPES)
    warm = run(3, train, name)
    assert_no_round(warm)
    assert traces(warm) == [0, 0, 0]


def test_padding_mask_as_a_keyword():
    assert_no_round(run(3, train, "llama", True))


def train_with_dropout(enabled, prime):
    if enabled:
        preshape.enable(strict=True, prime=prime)
    trainer = Trainer(models.gpt2(dropout=0.2))
    module = trainer.stages[0].submod
    optimizer = torch.optim.AdamW(module.parameters(), 1e-2)
    batches = [models.tokens(8, 6) for _ in range(20)]
    if not enabled:
        # Before 2.12, PyTorch's own round draws random numbers. It is kept out of the comparison.
        with torch.random.fork_rng():
            trainer.run(batches[0])
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        losses += [loss.item() for loss in trainer.run(batch)]
        optimizer.step()
    tensors = [*module.parameters(), *state_of(module), torch.get_rng_state()]
    return losses, [tensor.detach().numpy().tobytes() for tensor in tensors]


def test_twenty_steps_with_dropout_are_bit_identical_to_stock():
    stock = values(run(3, train_with_dropout, False, 0))
    assert len(set(stock[2][0])) == 80
    assert values(run(3, train_with_dropout, True, 0)) == stock
    assert values(run(3, train_with_dropout, True, 1)) == stock
