"""Every schedule, with shapes and modes that change."""

import preshape
import pytest
import torch
import torch.distributed as dist
from preshape._core.buffers import BufferPool

from tests.plugin.ranks import launch, run, values
from tests.plugin.trainer import Trainer, assert_no_round, boundaries, data, layers, loss_of, traces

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


def bound(lengths):
    preshape.enable(strict=True)
    trainer = Trainer(layers(None, None, None))
    for rows, length in lengths:
        preshape.bind(trainer.schedule, [(rows, length, 8)])
        trainer.step(data(rows, length))
    trainer.step(data())


def test_bind_sends_no_notes_once_the_traces_cover_the_shapes(tmp_path):
    run(3, bound, [(8, 5), (10, 6), (14, 7), (9, 30)], PRESHAPE_REPORT=tmp_path)
    for rank in (0, 1):
        assert boundaries(tmp_path, "notes", rank) == [4, 4, 0, 0, 4]


def fixed(last_length):
    preshape.enable()
    trainer = Trainer(layers(None, None))
    for length in (5, 5, last_length):
        trainer.step(data(8, length))


def test_fixed_shapes_send_no_notes_after_the_first_step(tmp_path):
    run(2, fixed, 5, PRESHAPE_FIXED_SHAPES=1, PRESHAPE_REPORT=tmp_path)
    assert boundaries(tmp_path, "notes") == [4, 0, 0]
    assert boundaries(tmp_path, "state") == ["unknown", "promised", "promised"]


def test_a_broken_promise_of_fixed_shapes_stops_every_rank():
    for outcome in launch(2, fixed, 6, PRESHAPE_FIXED_SHAPES=1):
        assert "given [2, 6, 8]" in outcome.error and "promised [2, 5, 8]" in outcome.error


def test_large_receive_buffers_are_reused_across_shapes():
    pool = BufferPool(torch.device("cpu"))
    first = pool.take([1 << 20], torch.float32)
    address = first.data_ptr()
    assert pool.take([1 << 19], torch.float32).data_ptr() != address
    del first
    assert pool.take([3, 1 << 18], torch.int32).data_ptr() == address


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
