import preshape
import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from tests.plugin import models
from tests.plugin.ranks import logs, run, values
from tests.plugin.trainer import Trainer, assert_no_round, one_microbatch, state_of, traces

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


def experts(plan):
    # With a plan to save, the steps wait for the trace, so its failure is always reported.
    preshape.enable(save_plan=plan)
    trainer = Trainer(models.mixtral_eager(), tolerance={"rtol": 1e-4, "atol": 1e-5})
    for shape in SHAPES:
        trainer.step(models.tokens(*shape))
    return trainer.counts


def test_mixtral_with_eager_experts_needs_no_probe(tmp_path):
    outcomes = run(3, experts, tmp_path / "plan.json")
    assert_no_round(outcomes)
    assert "cannot be traced" in logs(outcomes)


def images():
    preshape.enable()
    trainer = Trainer(models.qwen2_vl(), tolerance={"rtol": 1e-4, "atol": 1e-5})
    for length, side in [(9, 0), (9, 0), (12, 4), (10, 0), (15, 6), (12, 4)]:
        ids, kwargs = models.tokens(4, length) % models.IMAGE_START, {}
        if side:
            ids[:, 1], ids[:, 2 : 2 + side * side // 4] = models.IMAGE_START, models.IMAGE
            grid = torch.tensor([[1, side, side]] * 4)
            kwargs = {"pixels": torch.randn(4 * side * side, 24), "grid": grid}
        trainer.step(ids, **kwargs)
    return trainer.counts


def test_qwen2_vl_with_images_in_some_steps_needs_no_probe():
    assert_no_round(run(3, images))


def decode():
    preshape.enable()
    rank, calls = dist.get_rank(), []
    lm = LlamaForCausalLM(LlamaConfig(**models.SIZES, initializer_range=0.5)).eval()
    module = models.CachedPart(lm.model, [rank])
    module.register_forward_pre_hook(lambda *_: calls.append(None))
    schedule = ScheduleGPipe(PipelineStage(module, rank, 3, torch.device("cpu")), 1)
    for prompt in (models.tokens(2, 7), models.tokens(3, 4)):
        cache, text = DynamicCache(), [prompt]
        for _ in range(10):
            with torch.no_grad():
                hidden = schedule.step(*[text[-1]][rank:], cache=cache)
                token = (
                    lm.lm_head(hidden[:, -1:]).argmax(-1) if rank == 2 else prompt[:, :1].clone()
                )
            dist.broadcast(token, 2)
            text.append(token)
        options = {"attention_mask": torch.ones_like(prompt), "eos_token_id": None}
        assert torch.cat(text, 1).equal(lm.generate(prompt, max_new_tokens=10, **options))
    return len(calls)


@one_microbatch
def test_greedy_decoding_with_a_dynamic_cache_gives_the_text_of_generate():
    assert values(run(3, decode)) == [20] * 3
