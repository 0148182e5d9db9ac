"""tie_weights and clip_grad_norm_ on models that were split by hand."""

import copy
import sys

import preshape
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleLoopedBFS

from tests.plugin.ranks import logs, run

CPU = torch.device("cpu")
IDS = torch.arange(24).view(4, 6) % 11


def loss_of(logits, target):
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def layers():
    model = nn.Sequential()
    model.embed, model.first = nn.Embedding(11, 8), nn.Linear(8, 8)
    model.second, model.head = nn.Linear(8, 8), nn.Linear(8, 11, bias=False)
    return model


def split(model, count, group=None, wrap=lambda part: part):
    rank, ranks, size = dist.get_rank(group), dist.get_world_size(group), 4 // count
    stages = [
        PipelineStage(wrap(copy.deepcopy(model[at * size :][:size])), at, count, CPU, group=group)
        for at in range(rank, count, ranks)
    ]
    if len(stages) == 1:
        return stages, ScheduleGPipe(stages[0], 2, loss_fn=loss_of)
    return stages, ScheduleLoopedBFS(stages, 2, loss_fn=loss_of)


def train(count, replicas, norm_type):
    mesh = init_device_mesh(
        "cpu", (dist.get_world_size() // replicas, replicas), mesh_dim_names=("pp", "dp")
    )
    wrap = (lambda part: fully_shard(part, mesh=mesh["dp"])) if replicas > 1 else lambda part: part
    stages, schedule = split(whole := layers(), count, mesh["pp"].get_group(), wrap)
    preshape.tie_weights(schedule, "embed.weight", "head.weight")
    whole.head.weight = whole.embed.weight
    own = {name: p for stage in stages for name, p in stage.submod.named_parameters()}
    optimizers = [torch.optim.SGD(each, 1.0) for each in (own.values(), whole.parameters())]
    for _ in range(3):
        schedule.step(*[IDS] * stages[0].is_first, target=IDS.flip(1))
        loss_of(whole(IDS), IDS.flip(1)).backward()
        expected = nn.utils.clip_grad_norm_(whole.parameters(), 0.05, norm_type)
        assert expected > 0.05
        torch.testing.assert_close(preshape.clip_grad_norm_(schedule, 0.05, norm_type), expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, found in own.items():
        found = found.full_tensor() if replicas > 1 else found
        torch.testing.assert_close(found, whole.get_parameter(name))


@pytest.mark.parametrize(
    ("ranks", "count", "replicas", "norm_type", "enabled"),
    [
        (2, 2, 1, 2, "0"),
        (4, 4, 1, "inf", "1"),
        (2, 4, 1, 1, "1"),
        (4, 2, 2, 2, "1"),
        (1, 2, 1, 2, "0"),
    ],
)
def test_a_tied_and_clipped_model_trains_as_in_one_process(
    ranks, count, replicas, norm_type, enabled
):
    run(ranks, switched, enabled, train, count, replicas, float(norm_type))


def switched(enabled, function, *args):
    if enabled == "1":
        preshape.enable()
    return function(*args)


def clip_single_rows():
    """Half of the ranks hold an empty shard of every weight."""
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))
    whole, x = nn.Linear(3, 1), torch.randn(4, 3)
    part = fully_shard(copy.deepcopy(whole), mesh=mesh["dp"])
    stage = PipelineStage(part, 0, 1, CPU, group=mesh["pp"].get_group())
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    schedule.step(x, target=x[:, :1])
    nn.functional.mse_loss(whole(x), x[:, :1]).backward()
    for norm_type in (2, torch.inf):
        expected = nn.utils.clip_grad_norm_(whole.parameters(), 9, norm_type)
        torch.testing.assert_close(preshape.clip_grad_norm_(schedule, 9, norm_type), expected)


def test_empty_shards_are_clipped():
    run(2, clip_single_rows)


def bad_ties():
    _, schedule = split(layers(), 2)
    for names, message in [
        (("embed.weight", "lm_head.weight"), "cannot tie lm_head.weight: no stage has"),
        (("embed.weight", "second.weight"), r"it is \[8, 8\] of .* embed.weight is \[11, 8\]"),
        (("embed.weight",), "only stage 0 has it"),
        ((["embed.weight", "head.weight"][dist.get_rank()],), "give all the names on every rank"),
        ((["embed.weight", "head.weight"],), "takes the parameters' names"),
    ]:
        with pytest.raises(preshape.Error, match=message):
            preshape.tie_weights(schedule, *names)
    preshape.tie_weights(schedule, "embed.weight", "head.weight")
    with pytest.raises(preshape.Error, match="tied already"):
        preshape.tie_weights(schedule, "embed.weight", "head.weight")
    with pytest.raises(preshape.Error, match="expected a pipeline schedule"):
        preshape.clip_grad_norm_([], 1.0)
    with pytest.raises(preshape.Error, match="max_norm >= 0"):
        preshape.clip_grad_norm_(schedule, -1.0)
    assert preshape.clip_grad_norm_(schedule, 1.0) == 0


def test_bad_input_is_an_error_on_every_rank():
    run(2, bad_ties)


def hand_split_llamas():
    from examples.hand_split import Part
    from tests.plugin.pretrained import small_model

    preshape.enable()
    for title, tied, ties in [
        ("untied", False, False),
        ("tied", True, True),
        ("parted", True, False),
    ]:
        part = Part(small_model("llama", tie_word_embeddings=tied), dist.get_rank(), 2)
        stage = PipelineStage(part, dist.get_rank(), 2, CPU)
        schedule = ScheduleGPipe(stage, 2, loss_fn=loss_of)
        if ties:
            preshape.tie_weights(schedule, "model.embed_tokens.weight", "head.weight")
        print(f"<{title}>", file=sys.stderr, flush=True)
        for _ in range(2):
            schedule.step(*[IDS] * stage.is_first, target=IDS)


def test_only_a_tie_that_the_split_has_parted_gets_a_warning():
    text = logs(run(2, hand_split_llamas))
    assert text.count("preshape.tie_weights(") == 1
    assert "config ties head.weight" in text.rpartition("<parted>")[2]
