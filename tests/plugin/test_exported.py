"""From an exported model to a pipeline, as examples/train.py does it."""

import preshape
import pytest
import torch
import torch.distributed as dist
from torch import nn

from examples.train import counting_batch, export, load_model, next_token_loss
from tests.plugin.ranks import launch, run, values
from tests.plugin.trainer import Trainer, assert_no_round

GPT2_SPLIT = [f"lm.transformer.h.{index}" for index in (3, 6, 9)]


class Exported(Trainer):
    """Compares with the eager model, whose tied weight is one tensor."""

    def __init__(self, program, plan, schedule):
        stages = [preshape.stage_module(program, plan, index) for index in range(plan.num_stages)]
        super().__init__(stages, schedule, loss=next_token_loss, scale_grads=True, reference=False)
        self.plan = plan
        self.parameters = {
            name: parameter for i in self.mine for name, parameter in stages[i].named_parameters()
        }

    def check(self, ids, expected_losses, expected_gradients):
        losses = self.run(ids, target=ids)
        crossing = self.plan.boundaries(ids.tensor_split(self.microbatches)[0].shape)
        for index, tensors in enumerate(crossing):
            if (index in self.mine) != (index + 1 in self.mine):
                needed = sum(1 + tensor["requires_grad"] for tensor in tensors)
                self.counts["extra_messages"] -= needed * self.microbatches
        for tie in self.plan.tied:
            owners = {self.owners[index] for index in tie["stages"]}
            if dist.get_rank() in owners:
                self.counts["extra_messages"] -= 2 * (len(owners) - 1)
        if losses:
            torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=1e-5)
        assert self.parameters
        for name, parameter in self.parameters.items():
            expected = expected_gradients[name]
            assert (parameter.grad - expected).norm() <= 1e-3 * expected.norm() + 1e-7, name


def descend(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter -= 1e-3 * parameter.grad
            parameter.grad = None


def one_process(model, batches, microbatches=4, update=True):
    """Yields each step's losses and gradients."""
    for ids in batches:
        losses = [next_token_loss(model(part), part) for part in ids.tensor_split(microbatches)]
        torch.stack(losses).sum().backward()
        for parameter in model.parameters():
            parameter.grad /= microbatches
        named = model.named_parameters(remove_duplicate=False)
        yield [loss.detach() for loss in losses], {name: p.grad for name, p in named}
        if update:
            descend(model.parameters())


GPT2_BATCHES = [(1, 4, 12), (2, 4, 7), (3, 8, 5)]


def prepare_gpt2(folder):
    model = load_model("openai-community/gpt2")
    torch.export.save(export(model), folder / "gpt2.pt2")
    batches = [counting_batch(*batch) for batch in GPT2_BATCHES]
    for step, result in enumerate(one_process(model, batches)):
        torch.save(result, folder / f"step{step}.pt")


def train_gpt2(folder):
    program = torch.export.load(folder / "gpt2.pt2")
    plan = preshape.plan(folder / "gpt2.pt2", split=GPT2_SPLIT)
    assert [tie["stages"] for tie in plan.tied] == [[0, 3]]
    results = []
    for schedule in ("GPipe", "1F1B"):
        trainer = Exported(program, plan, schedule)
        preshape.attach(trainer.schedule, plan)
        initial = {name: p.detach().clone() for name, p in trainer.parameters.items()}
        for step, batch in enumerate(GPT2_BATCHES):
            trainer.check(counting_batch(*batch), *torch.load(folder / f"step{step}.pt", mmap=True))
            descend(trainer.parameters.values())
        for name, parameter in trainer.parameters.items():
            parameter.data.copy_(initial[name])
        results.append(dict(trainer.counts))
    return results


def test_pretrained_gpt2_in_four_stages_trains_as_in_one_process(tmp_path):
    run(1, prepare_gpt2, tmp_path, backend=None)
    outcomes = run(4, train_gpt2, tmp_path, timeout=300)
    for file in tmp_path.glob("*.pt*"):
        file.unlink()
    nothing = {"extra_messages": 0, "extra_forwards": 0, "traces": 0}
    assert values(outcomes) == [[nothing, nothing]] * 4


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1024, 8)
        self.blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        self.head = nn.Linear(8, 1024, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.blocks(self.table(ids)) * (ids > 9)[..., None])


def train_tied(schedule, stages, enabled):
    model, twin = Tied(), Tied()
    twin.load_state_dict(model.state_dict())
    program = export(model)
    plan = preshape.plan(program, split=[f"blocks.{index}" for index in range(1, stages)])
    if enabled:
        preshape.enable(plan=plan)
    trainer = Exported(program, plan, schedule)
    batches = [counting_batch(step, 8, 6) for step in range(3)]
    for ids, expected in zip(batches, one_process(twin, batches, update=False), strict=True):
        trainer.check(ids, *expected)
    return trainer.counts


@pytest.mark.parametrize(("schedule", "stages"), [("1F1B", 2), ("LoopedBFS", 4), ("DualPipeV", 4)])
def test_a_tied_weight_accumulates_the_gradients_of_one_process(schedule, stages):
    assert_no_round(run(2, train_tied, schedule, stages, True))


def freeze_tied(stages):
    program = export(Tied())
    plan = preshape.plan(program, split=["blocks.1", "blocks.2"])
    trainer = Exported(program, plan, "GPipe")
    preshape.attach(trainer.schedule, plan)
    for name, parameter in trainer.parameters.items():
        parameter.requires_grad_(name.startswith("blocks") or dist.get_rank() not in stages)
    trainer.run(counting_batch(0, 8, 6), target=counting_batch(0, 8, 6))
    return [name for name, parameter in trainer.parameters.items() if parameter.grad is None]


def test_a_tied_weight_is_frozen_on_all_its_stages_or_on_none():
    assert values(run(3, freeze_tied, [0, 2])) == [["table.weight"], [], ["head.weight"]]
    first, _, last = launch(3, freeze_tied, [0], stalled=[1])
    assert all("is frozen on some of ranks [0, 2]" in outcome.error for outcome in (first, last))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="PyTorch alone cannot send a mask")
def test_with_the_plugin_off_ties_still_hold_and_the_round_is_seen():
    outcomes = run(2, train_tied, "1F1B", 2, False)
    with pytest.raises(AssertionError):
        assert_no_round(outcomes)
