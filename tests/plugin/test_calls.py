"""By default, each step makes stock PyTorch's calls of the user's code, or those of a run with no
probe. Random jobs run on 2 x 2 ranks, and each rank records every real call."""

import logging
import logging.handlers
import os
import random
from dataclasses import dataclass

import preshape
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

from tests.plugin.ranks import run, values
from tests.plugin.trainer import WIDTH, data, loss_of

JOBS = 8
STAGES = {"GPipe": 2, "1F1B": 2, "Interleaved1F1B": 4, "LoopedBFS": 4, "ZBVZeroBubble": 4}
TRAITS = ["compiled", "compiled", "untraceable", "integers", "reduces", "functional", "frozen"]
# Before 2.12, PyTorch probes only once, and each stage decides by its own declared shapes.
VOTES = torch.__version__ >= "2.12"


@dataclass
class Job:
    schedule: str
    wrapper: str
    # For each stage: what both of its replicas do, and the replica that cannot be traced.
    traits: list[set[str]]
    odd_replica: int
    declared: list[bool]
    lengths: list[int]
    training: list[bool]
    # For each replica: "cold", "warm" or "stale".
    caches: list[str]


def jobs(seed):
    draw = random.Random(seed)
    for _ in range(JOBS):
        schedule = draw.choice(list(STAGES))
        count = STAGES[schedule]
        declared = draw.choice(
            [[False] * count] * 3 + [[True] * count, [VOTES] + [False] * (count - 1)]
        )
        # Stock PyTorch cannot evaluate under ZBV, nor before 2.12 start with an evaluation.
        trains = 4 if schedule == "ZBVZeroBubble" else int(not VOTES)
        wrappers = ["none", "fsdp"] + ["ddp"] * (count == 2)
        yield Job(
            schedule,
            draw.choice(wrappers),
            [set(draw.sample(TRAITS, 2)) for _ in range(count)],
            draw.randrange(2),
            declared,
            [5, draw.choice([5, 7])],
            [draw.random() < 0.7 or number < trains for number in range(4)],
            [draw.choice(["cold", "warm", "stale"]) for _ in range(2)],
        )


def note(text):
    """A trace's notes stay in its own process, and no cache key looks into a logger."""
    logging.getLogger("calls").warning(text)


class Noted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index, group):
        ctx.index, ctx.group = index, group
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        note(f"backward {ctx.index}")
        if ctx.group is not None:
            dist.all_reduce(torch.ones(1), group=ctx.group)
        return gradient, None, None


class Stage(nn.Module):
    def __init__(self, job, index, group):
        super().__init__()
        self.map, self.index, self.group = nn.Linear(WIDTH, WIDTH), index, lambda: group
        self.traits = sorted(job.traits[index])
        self.prints = "untraceable" in self.traits and group.rank() == job.odd_replica
        self.sends_integers = "integers" in self.traits and index + 1 < len(job.traits)
        self.map.bias.requires_grad_("frozen" not in self.traits)
        self.map.weight.register_post_accumulate_grad_hook(lambda _: note(f"accumulated {index}"))
        self.register_forward_pre_hook(lambda *_: note(f"pre-hook {index}"))
        self.register_forward_hook(lambda *_: note(f"hook {index}"))
        if "compiled" in self.traits:
            self.map.compile(backend="eager")

    def forward(self, x, _integers=None):
        note(f"forward {self.index}")
        if self.index == 0:
            x = x.repeat(1, int(os.environ["REPEATS"]), 1)
        reduces = "reduces" in self.traits
        x = Noted.apply(self.map(x), self.index, self.group() if reduces else None)
        if reduces:
            dist.all_reduce(torch.ones(3), group=self.group())
        if "functional" in self.traits:
            x = x + 0 * functional.all_reduce(torch.ones(WIDTH), "sum", self.group())
        if self.prints and x.sum() > 1e30:
            print("large")
        return (x, x.argmax(-1)) if self.sends_integers else x


def noted_loss(output, target):
    note("loss")
    return loss_of(output, target)


def boundary(job, index, length):
    if index < 0:
        return (torch.empty(2, length, WIDTH),)
    hidden = torch.empty(2, length * int(os.environ["REPEATS"]), WIDTH, requires_grad=True)
    integers = "integers" in job.traits[index] and index + 1 < len(job.traits)
    return (hidden, hidden.argmax(-1)) if integers else (hidden,)


def train(job, mesh, declared):
    """Returns this rank's record of each step."""
    group, count, stages = mesh.get_group("dp"), len(job.traits), []
    length, folded = job.lengths[group.rank()], job.schedule == "ZBVZeroBubble"
    for index in range(count):
        if (min(index, count - 1 - index) if folded else index % 2) != mesh.get_local_rank("pp"):
            continue
        module = Stage(job, index, group)
        if job.wrapper == "fsdp":
            fully_shard(module, mesh=mesh["dp"])
        elif job.wrapper == "ddp":
            module = nn.parallel.DistributedDataParallel(module, process_group=group)
        shapes = {"input_args": boundary(job, index - 1, length)}
        shapes["output_args"] = boundary(job, index, length)
        options = {"group": mesh.get_group("pp"), **(shapes if declared[index] else {})}
        stages.append(PipelineStage(module, index, count, torch.device("cpu"), **options))
    schedule = get_schedule_class(job.schedule)(stages if count > 2 else stages[0], 4, noted_loss)
    if hasattr(schedule, "register_post_metadata_inference_cleanup"):
        schedule.register_post_metadata_inference_cleanup(lambda: note("callback"))
    logger, record = logging.getLogger("calls"), []
    for training in job.training:
        logger.handlers = [handler := logging.handlers.BufferingHandler(10_000)]
        before = group._get_sequence_number_for_group()
        inputs = [data(8, length)] * stages[0].is_first
        with torch.set_grad_enabled(training):
            (schedule.step if training else schedule.eval)(*inputs, target=torch.ones(8))
        collectives = group._get_sequence_number_for_group() - before
        record.append([*(each.msg for each in handler.buffer), f"{collectives} collectives"])
    return record


def records(seed, folder):
    mesh, found = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp")), []
    replica = mesh.get_local_rank("dp")
    for number, job in enumerate(jobs(seed)):
        torch._dynamo.reset()
        preshape.disable()
        os.environ["REPEATS"] = "1"
        stock = train(job, mesh, job.declared)
        no_probe = train(job, mesh, [True] * len(job.declared))
        # The replicas of an earlier job agree with each other, and each leaves a cache of its own.
        for cache, repeats in (("warm", "1"), ("stale", "2")):
            if cache in job.caches:
                os.environ["REPEATS"] = repeats
                preshape.enable(cache_dir=folder / f"{number}{cache}{replica}")
                train(job, mesh, job.declared)
        os.environ["REPEATS"] = "1"
        preshape.enable(cache_dir=folder / f"{number}{job.caches[replica]}{replica}")
        found.append((stock, no_probe, train(job, mesh, job.declared)))
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("CALL_SEEDS", "2"))))
def test_each_step_makes_the_calls_of_stock_or_of_a_run_with_no_probe(seed, tmp_path):
    ranks, outcomes = values(run(4, records, seed, tmp_path, timeout=120)), set()
    for number, job in enumerate(jobs(seed)):
        for step in range(len(job.training)):
            stock, no_probe, ours = ([rank[number][i][step] for rank in ranks] for i in range(3))
            # It is the same choice on every rank of the job.
            assert ours == (no_probe if ours == no_probe else stock), (job, step)
            outcomes.add((ours == stock, ours == no_probe))
    assert {(True, False), (True, True)} <= outcomes
