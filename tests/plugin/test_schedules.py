"""Every schedule, with shapes and modes that change."""

import preshape
import pytest
import torch
import torch.distributed as dist

from tests.plugin.ranks import launch, run, values
from tests.plugin.trainer import Trainer, assert_no_round, data, layers, loss_of, traces

STAGES = {
    "GPipe": 2,
    "1F1B": 2,
    "Interleaved1F1B": 4,
    "LoopedBFS": 4,
    "InterleavedZeroBubble": 4,
    "ZBVZeroBubble": 4,
    "DualPipeV": 4,
}


def vary(schedule, frozen):
    preshape.enable(strict=True)
    modules = layers(*[None] * STAGES[schedule])
    modules[0].requires_grad_(not frozen)
    trainer = Trainer(modules, schedule)
    for rows, length in [(8, 5), (8, 9), (20, 2), (10, 3), (4, 1)]:
        trainer.step(data(rows, length))
        trainer.step(data(rows, length + 1), train=False)
    return trainer.counts


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("schedule", STAGES)
def test_schedule(schedule, frozen):
    assert_no_round(run(2, vary, schedule, frozen))


def test_a_warm_start_traces_nothing():
    assert min(traces(run(2, vary, "Interleaved1F1B", False))) > 0
    assert traces(run(2, vary, "Interleaved1F1B", False)) == [0, 0]


def stock():
    trainer = Trainer(layers(None, None))
    trainer.step(data())
    return trainer.counts


def test_the_counters_see_the_stock_round():
    for counts in values(run(2, stock)):
        assert counts["extra_messages"] > 0
        assert counts["extra_forwards"] == 1


def ragged():
    preshape.enable(strict=True)
    trainer = Trainer(layers(None, None))
    batches = [data(2, length) for length in (3, 7, 2, 5)]
    targets, losses = list(torch.randn(4, 2)), []
    first = dist.get_rank() == 0
    arguments = {"arg_mbs": [(x,) for x in batches]} if first else {"target_mbs": targets}
    trainer.schedule._stage.has_backward = True
    trainer.schedule._step_microbatches(**arguments, losses=losses)
    for inputs, target in zip(batches, targets, strict=True):
        loss_of(trainer.reference[1](trainer.reference[0](inputs)), target).backward()
    (index,) = trainer.mine
    ours, theirs = trainer.modules[index].map.weight, trainer.reference[index].map.weight
    torch.testing.assert_close(ours.grad, theirs.grad)


def test_pre_split_microbatches_of_different_lengths():
    run(2, ragged)


def unfreeze():
    preshape.enable(strict=True)
    trainer = Trainer(layers(None, None))
    for trainable in (False, True, False):
        for module in (trainer.modules[0], trainer.reference[0]):
            module.requires_grad_(trainable)
        trainer.step(data())
    return trainer.counts


def test_trainability_changes_between_steps():
    assert_no_round(run(2, unfreeze))


def store_writes(trainer, inputs, before=lambda: None):
    """Runs a step, and counts the calls that preshape makes to the Store."""
    from preshape._runtime.channel import Channel

    channel, calls = Channel.of(dist.group.WORLD), []
    perform = channel._perform
    channel._perform = lambda *call: (calls.append(call), perform(*call))[1]
    before()
    trainer.step(inputs)
    del channel._perform
    return len(calls)


def bound():
    preshape.enable(strict=True)
    trainer = Trainer(layers(None, None, None))
    counts = []
    for rows, length in [(8, 5), (10, 6), (14, 7), (9, 30)]:
        shape = (rows, length, 8)
        counts.append(
            store_writes(
                trainer, data(rows, length), lambda s=shape: preshape.bind(trainer.schedule, [s])
            )
        )
    return [*counts, store_writes(trainer, data())]


def test_bind_announces_nothing_once_the_plan_covers_the_shapes():
    for counts in values(run(3, bound)):
        assert [count > 0 for count in counts] == [True, True, False, False, True]


def fixed(last_length):
    preshape.enable()
    trainer = Trainer(layers(None, None))
    return [store_writes(trainer, data(8, length)) for length in (5, 5, last_length)]


def test_fixed_shapes_announce_nothing_after_the_first_step():
    for counts in values(run(2, fixed, 5, PRESHAPE_FIXED_SHAPES=1)):
        assert counts[0] > 0 and counts[1:] == [0, 0]


def test_a_broken_promise_of_fixed_shapes_stops_every_rank():
    for outcome in launch(2, fixed, 6, PRESHAPE_FIXED_SHAPES=1):
        assert "given [2, 6, 8]" in outcome.error and "promised [2, 5, 8]" in outcome.error


def buffers():
    preshape.enable(strict=True)
    trainer = Trainer(layers(None, None))
    for length in [40, *range(2, 40)]:
        trainer.step(data(8, length))
    (transport,) = trainer.schedule._preshape._driver._transports.values()
    return [item.nbytes() for pool in transport._pools.values() for item in pool._storages]


def test_receive_buffers_are_reused_across_shapes():
    for sizes in values(run(2, buffers)):
        # The first step's buffers, the largest, served all the others.
        assert 0 < len(sizes) <= 4 and set(sizes) == {2 * 40 * 8 * 4}


def toggle():
    trainer = Trainer(layers(None, None))
    preshape.enable()
    trainer.step(data())
    planned = dict(trainer.counts)
    preshape.disable()
    trainer.step(data())
    return planned["extra_forwards"], trainer.counts["extra_forwards"]


def test_enable_after_construction_and_disable():
    assert values(run(2, toggle)) == [(0, 1), (0, 1)]


def two_schedules():
    preshape.enable(strict=True)
    trainer = Trainer(layers(None, None))
    other = type(trainer.schedule)(trainer.stages[0], 4, trainer.loss, scale_grads=False)
    for length in (5, 6, 7, 8):
        trainer.step(data(8, length))
        trainer.schedule, other = other, trainer.schedule
    return trainer.counts


def test_two_schedules_share_their_stages():
    assert_no_round(run(2, two_schedules))
