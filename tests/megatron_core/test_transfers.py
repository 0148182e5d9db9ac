"""Forecasts and corrections under each of Megatron's schedules, against one process."""

import copy
import gc
import pickle
import random
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests import stand_in
from tests.megatron_core import gpt, shims
from tests.megatron_core.toy import SCHEDULES, Toy, forward_step
from tests.plugin.ranks import logs, run, values


def set_up():
    """Returns the device."""
    if dist.get_backend() == "nccl":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        return "cuda"
    shims.install(device := dist.get_backend().replace("gloo", "cpu"))
    return device


class Resizing:
    """Every stage adds `rows` to its output, which no cache key shows."""

    rows = 0

    @staticmethod
    def change(index, x):
        rows = Resizing.rows
        return torch.cat([x, x[:rows]]) if rows >= 0 else x[:rows] * 1


def lengths(seed, count=8):
    return random.Random(seed).sample(range(12, 40), count)


def with_wrong_forecasts(schedule, device, training, _calls):
    toy = Toy(schedule, Resizing.change, device)
    # Longer tensors travel out of band, and shorter ones in their receives. The last are empty.
    for step, Resizing.rows in enumerate([0, 0, 2, 2, -1, -1, -99]):
        toy.checked_step(lengths(step), training)


def each_schedule(names):
    device, runs = set_up(), {}
    for name in names:
        for training in (True, False):
            work = partial(with_wrong_forecasts, name, device, training)
            runs[name, training] = gpt.observed(work, cache_dir=gpt.cache(f"{name}{training}"))
    return runs


def check_wrong_forecasts(ranks, backend, names=tuple(SCHEDULES)):
    # On two ranks, old releases put these transfers in the wrong order, and preshape leaves them.
    names = [name for name in names if ranks > 2 or name != "interleaved"]
    first = values(run(ranks, each_schedule, names, backend=backend, timeout=120))[0]
    for name, found in first.items():
        assert found.calls["shapes"] == 0, name
        assert found.total("headers", step=1) == found.total("corrections", step=1) == 0, name
        assert found.total("corrections", step=2) > 0 == found.total("corrections", step=3), name
        assert found.total("corrections", step=4) > 0, name


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.quick), 4])
def test_wrong_forecasts_are_corrected(ranks):
    check_wrong_forecasts(ranks, "gloo")


@pytest.mark.stand_in
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_stand_in_with_nccls_rules_finds_no_deadlock(ranks):
    check_wrong_forecasts(ranks, stand_in.NAME)


def in_one_round():
    device = set_up()
    for name in SCHEDULES:
        work = partial(Toy(name, device=device).checked_step, lengths(0, 4))
        gpt.observed(lambda _, work=work: work(), log="info")


@pytest.mark.parametrize(
    "backend", ["gloo", pytest.param(stand_in.NAME, marks=pytest.mark.stand_in)]
)
def test_as_many_microbatches_as_ranks(backend):
    """Stock is no reference here: when it interleaves, its shape exchange can deadlock."""
    run(4, in_one_round, backend=backend)


def unusual_jobs():
    set_up()

    def sizes_from_values(_calls):
        toy = Toy("interleaved with overlap", lambda i, x: x[x[:, 0, 0] > x[0, 0, 0] - 0.1] * 1)
        for step in range(10):
            torch.manual_seed(step)
            toy.checked_step([16, 17, 16, 18])

    def halving(_calls):
        # As context and sequence parallelism do, the first stage keeps its share of the tokens.
        toy = Toy("1F1B", lambda i, x: x[: len(x) // 4] * 1 if i == 0 else x)
        for step in range(3):
            toy.checked_step([4 * length for length in lengths(step)])

    def model_not_called(_calls):
        toy, step = Toy("1F1B"), lambda data, model: forward_step(data, model.forward)
        for seed in range(4):
            toy.checked_step(lengths(seed, 3), forward_step_func=step)

    def copied_and_compiled(_calls):
        toy, graphs = Toy("1F1B"), []

        def step(data, model):
            model.received, received = None, model.received
            assert (
                pickle.dumps(model._forward_pre_hooks)
                and copy.deepcopy(model._forward_pre_hooks) is not None
            )
            model.received = received
            return forward_step(data, call)

        backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
        call = torch.compile(lambda x: toy.stages[0](x), backend=backend, fullgraph=True)
        for _ in range(3):
            toy.checked_step([5, 5], forward_step_func=step)
        assert len(graphs) == 1 and not toy.stages[0]._forward_pre_hooks

    def retried_on_one_rank(_calls):
        toy = Toy("1F1B")

        def failing(data, model):
            model(torch.zeros(3, 1, 4))
            raise MemoryError

        for step in range(3):
            if step == 2 and dist.get_rank() == 0:
                with pytest.raises(MemoryError):
                    toy.checked_step(lengths(step), forward_step_func=failing)
            toy.checked_step(lengths(step))

    def group_destroyed(_calls):
        toy = Toy("1F1B")
        toy.checked_step(lengths(0))
        kept = [weakref.ref(each) for each in (toy.groups.pp, *toy.stages)]
        dist.barrier()
        dist.destroy_process_group(toy.groups.pp)
        del toy
        gc.collect()
        assert [each() for each in kept] == [None, None]

    works = [sizes_from_values, halving, model_not_called, copied_and_compiled]
    works += [retried_on_one_rank, group_destroyed]
    return {work.__name__: gpt.observed(work, cache_dir=gpt.cache(work.__name__)) for work in works}


def test_unusual_jobs_cost_headers_at_most():
    outcomes = run(2, unusual_jobs)
    runs = values(outcomes)[0]
    assert "[warning] preshape" not in logs(outcomes)
    assert [each.calls["shapes"] for each in runs.values()] == [0] * len(runs)
    assert runs["sizes_from_values"].total("corrections", step=-1) == 0
    assert runs["halving"].total("headers", step=-1) == runs["halving"].total("corrections") == 0
    assert runs["model_not_called"].total("corrections") == 0
    assert runs["retried_on_one_rank"].total("corrections") == 1
