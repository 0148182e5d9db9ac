"""What trainers do to a schedule, and what clusters do to a job."""

import copy
import gc
import os
import pickle
import signal
import time
import weakref
from datetime import timedelta

import preshape
import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from tests.plugin.ranks import CONTEXT, launch, logs, run, values
from tests.plugin.test_outputs import keeps_some
from tests.plugin.test_tracing import pools
from tests.plugin.trainer import (
    Layer,
    Trainer,
    assert_no_round,
    data,
    layers,
    loss_of,
    one_microbatch,
)


def retried(schedule, stages, fixed):
    preshape.enable(fixed_shapes=fixed)
    trainer = Trainer(layers(*[None] * stages), schedule)
    for length in (5, 5, 5 if fixed else 3):
        if 0 in trainer.mine:
            hook = trainer.modules[0].map.register_forward_hook(lambda *_: 1 / 0)
            with (
                torch.random.fork_rng(),
                pytest.raises(RuntimeError, match="failed to run forward"),
            ):
                trainer.run(data(8, 5))
            hook.remove()
        trainer.step(data(8, length))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("schedule", "stages"), [("1F1B", 2), ("Interleaved1F1B", 4)])
def test_the_first_rank_retries_a_step_alone_also_with_a_smaller_batch(schedule, stages, fixed):
    run(2, retried, schedule, stages, fixed, timeout=20)


def in_flight(signal_file):
    preshape.enable()
    trainer = Trainer(layers(None, None, None, None), "GPipe", 1)
    trainer.step(data(), train=False)
    for length in (3, 9):
        if length == 3 and dist.get_rank() == 3:
            # The last rank starts only when the first has sent both batches.
            deadline = time.monotonic() + 20
            while not signal_file.exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
        trainer.step(data(8, length), train=False)
    signal_file.touch()


@one_microbatch
def test_several_batches_are_in_flight(tmp_path):
    run(4, in_flight, tmp_path / "sent")


def initialized_outside():
    preshape.enable()
    trainer = Trainer(layers(None, None))
    for _ in range(2):
        trainer.schedule._initialize_stage((data(2),) * (0 in trainer.mine), {})
        trainer.step(data())
    return trainer.counts


def test_initialize_stage_outside_a_step_runs_no_probe():
    assert_no_round(run(2, initialized_outside))


def plain_schedule():
    stage = PipelineStage(Layer(), dist.get_rank(), 2, torch.device("cpu"))
    return ScheduleGPipe(stage, 2, loss_fn=loss_of)


def gradient_after_a_step(schedule, length):
    schedule._stage.submod.zero_grad()
    schedule.step(*[torch.ones(4, length, 8)][dist.get_rank() :], target=torch.ones(4))
    return schedule._stage.submod.map.weight.grad


def copied(how, ranks):
    preshape.enable()
    schedule = plain_schedule()
    expected = gradient_after_a_step(schedule, 5)
    if dist.get_rank() in ranks:
        schedule = (
            pickle.loads(pickle.dumps(schedule))
            if how == "pickle"
            else getattr(copy, how)(schedule)
        )
    gradient_after_a_step(schedule, 9)
    torch.testing.assert_close(gradient_after_a_step(schedule, 5), expected)
    return pickle.dumps(schedule), expected.tolist()


def unpickled(saved):
    schedule, expected = saved[dist.get_rank()]
    schedule = pickle.loads(schedule)
    gradient_after_a_step(schedule, 3)
    torch.testing.assert_close(gradient_after_a_step(schedule, 5), torch.tensor(expected))


@pytest.mark.parametrize("how", ["copy", "deepcopy", "pickle"])
def test_a_copied_schedule_trains_its_own_stage(how):
    run(2, copied, how, [1])
    run(2, unpickled, values(run(2, copied, how, [0, 1])))


def deleted():
    gc.disable()
    schedule = plain_schedule()
    attachment = preshape.attach(schedule)
    gradient_after_a_step(schedule, 5)
    weight = weakref.ref(schedule._stage.submod.map.weight)
    del schedule
    assert weight() is None
    return attachment.state_dict()


@pytest.mark.parametrize("prime", [0, 1])
def test_a_deleted_schedule_frees_its_weights_at_once(prime):
    first, second = values(run(2, deleted, PRESHAPE_PRIME=prime))
    assert first == second and "cases" in first["plan"]


def without_an_interface(ranks):
    preshape.enable()
    if dist.get_rank() in ranks:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    trainer = Trainer(layers(*[keeps_some] * 5, pools), "Interleaved1F1B", 3)
    for length in (30, 30, 20_000):
        trainer.step(data(6, length))
    return preshape.attach(trainer.schedule).state_dict()


@pytest.mark.parametrize("ranks", [[1], [0, 1, 2]])
def test_neighbours_with_no_direct_link_use_the_store_after_one_warning(ranks):
    outcomes = run(3, without_an_interface, ranks)
    (warning,) = [line for line in logs(outcomes).splitlines() if "[warning]" in line]
    assert "go through the Store" in warning
    assert values(outcomes) == values(outcomes)[:1] * 3


def host_store(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    pipe.recv()


def with_a_store_that_freezes(port, pid, steps_before):
    store, rank = dist.TCPStore("127.0.0.1", port), int(os.environ["RANK"])
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=4)
    )
    preshape.enable()
    trainer = Trainer(layers(None, None))
    for _ in range(steps_before):
        trainer.step(data())
    dist.barrier()
    os.kill(pid, signal.SIGSTOP)
    dist.barrier()
    trainer.step(data(8, 9), train=False)
    Trainer(layers(None, None), "GPipe").step(data())


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_frozen_store_is_named_at_the_start_and_not_needed_later(steps_before):
    ours, theirs = CONTEXT.Pipe()
    host = CONTEXT.Process(target=host_store, args=(theirs,))
    host.start()
    try:
        arguments = ours.recv(), host.pid, steps_before
        outcomes = launch(2, with_a_store_that_freezes, *arguments, backend=None)
    finally:
        host.kill()
        host.join()
    for outcome in outcomes:
        assert not outcome.error if steps_before else "is frozen" in outcome.error


def loses_its_first_rank(number):
    preshape.enable()
    trainer = Trainer(layers(None, None, None))
    trainer.step(data())
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(os.getpid(), number)
    trainer.step(data())


def test_a_dead_neighbour_is_named_with_no_time_out_and_a_frozen_one_after_it():
    _, *others = launch(3, loses_its_first_rank, signal.SIGKILL, timeout=3600)
    assert all("rank 0, which is dead or has left" in outcome.error for outcome in others)
    _, second, third = launch(3, loses_its_first_rank, signal.SIGSTOP, timeout=4, stalled=[0])
    assert "from rank 0, which is dead or stalled" in second.error and "stalled" in third.error
