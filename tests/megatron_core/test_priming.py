"""Priming under PRESHAPE_PRIME=1, beside what test_gpt.py shows of it."""

import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.megatron_core import gpt, shims
from tests.megatron_core.gpt import EXPERTS, OVERLAP, Job
from tests.megatron_core.toy import WIDTH, Toy, forward_step
from tests.plugin.ranks import logs, run, values


def meeting(fixed):
    shims.install()
    store, met = dist.distributed_c10d._get_default_store(), set()

    def meet(name):
        """Returns once every rank is in its first forward, or in its first backward."""
        if name not in met:
            met.add(name)
            store.add(name, 1)
            while store.add(name, 0) < dist.get_world_size():
                time.sleep(0.01)

    def change(_index, x):
        meet("forward")
        x.register_hook(lambda _: meet("backward"))
        return x

    toy = Toy("interleaved", change, variable_seq_lengths=not fixed)
    gpt.observed(lambda _: toy.step([torch.ones(5, 1, WIDTH)] * 3), prime=1)
    return sorted(met)


@pytest.mark.parametrize("fixed", [False, True])
def test_all_ranks_make_their_first_calls_at_once(fixed):
    assert values(run(3, meeting, fixed)) == [["backward", "forward"]] * 3


def fixed_and_default():
    gpt.set_up(2)
    # With fixed shapes, stock 0.16 frees outputs that are in flight, and its results vary.
    fixed = {"variable_seq_lengths": False, "deallocate_pipeline_outputs": False}
    job = Job(2, config=OVERLAP | EXPERTS | fixed)
    train = partial(gpt.observed, partial(gpt.train, job))
    stock = train()
    store = dist.distributed_c10d._get_default_store()
    dist.barrier()
    keys = store.num_keys()
    default = train(log="info")
    dist.barrier()
    assert store.num_keys() == keys
    dist.barrier()
    varying = gpt.observed(partial(gpt.train, replace(job, config=OVERLAP)), log="info")
    return stock, default, train(prime=1), varying


def test_fixed_shapes_send_nothing_new_and_are_primed_only_on_request():
    outcomes = run(2, fixed_and_default)
    for stock, default, primed, varying in values(outcomes):
        assert stock.results == default.results == primed.results
        assert default.calls == stock.calls and default.total("notes") == 0
        assert primed.calls["forwards"] == stock.calls["forwards"] + 4
        assert varying.calls["forwards"] == stock.calls["forwards"]
    assert logs(outcomes).count("PRESHAPE_PRIME=1 starts all stages at once") == 2


class Loader:
    def __init__(self, batches):
        self.take = iter(batches).__next__


def awkward_jobs():
    shims.install()
    batches, rank = [torch.ones(5, 1, WIDTH)] * 2, dist.get_rank()

    def counted(toy, calls, **arguments):
        toy.stages[0].decoder.register_forward_hook(lambda *_: calls.update(["forwards"]))
        return [each.tolist() for each in toy.step(batches, **arguments)]

    def quantized(calls):
        toy = Toy("1F1B")
        toy.config.fp8 = "e4m3" if rank == 1 else None
        return counted(toy, calls)

    def accumulated(calls):
        toy = Toy("1F1B")
        toy.stages[0].decoder.weight.main_grad = gradient = torch.ones(1)
        return counted(toy, calls), gradient.item()

    def no_iterator(calls):
        take = Loader(batches).take
        step = lambda _, model: forward_step(iter([take()]), model)  # noqa: E731
        return counted(Toy("1F1B"), calls, data_iterator=None, forward_step_func=step)

    def loader(calls):
        step = lambda data, model: forward_step(iter([data.take()]), model)  # noqa: E731
        return counted(Toy("1F1B"), calls, data_iterator=Loader(batches), forward_step_func=step)

    def random_batches(calls):
        data = iter(lambda: [torch.randn(5, 1, WIDTH)], None)
        step = lambda data, model: forward_step(iter([next(data).pop()]), model)  # noqa: E731
        found = counted(Toy("1F1B"), calls, data_iterator=data, forward_step_func=step)
        return found, torch.rand(()).item()

    def wrong_guess(calls):
        toy = Toy("1F1B", lambda i, x: x[:2] * 1 if i == 0 else x * torch.ones(2, 1, 1))
        return counted(toy, calls)

    def failing(calls):
        def change(index, x):
            calls["tries"] += 1
            assert index == 0 or calls["tries"] > 1 or not failing.primes, "not yet"
            return x

        return counted(Toy("1F1B", change), calls)

    found = {}
    for work in (quantized, accumulated, no_iterator, loader, random_batches, wrong_guess, failing):
        failing.primes = False
        stock = gpt.observed(work)
        failing.primes = True
        primed = gpt.observed(work, prime=1)
        assert primed.results == stock.results, work.__name__
        found[work.__name__] = primed.calls["forwards"] - stock.calls["forwards"]
    return found


@pytest.mark.quick
def test_what_cannot_be_undone_is_not_primed_and_the_line_says_why():
    outcomes = run(2, awkward_jobs)
    unprimed = dict.fromkeys(["quantized", "accumulated", "no_iterator", "loader"], 0)
    # The user has vouched for one extra call, so one that fails is not repeated.
    once = dict.fromkeys(["random_batches", "wrong_guess", "failing"], 1)
    assert values(outcomes) == [unprimed | once] * 2
    for line in (
        "not primed: fp8 keeps a history of quantization scales",
        "not primed: the gradient buffers are not zero",
        "not primed: the first stage has no data iterator",
        "not primed: the data comes from a Loader",
        "stage 1 could not be primed: RuntimeError: The size of tensor",
        "stage 1 could not be primed: AssertionError: not yet",
    ):
        assert logs(outcomes).count(line) == 1, line
