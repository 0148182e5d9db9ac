"""The schedules, called in the ways of Megatron-LM, NeMo and verl, give stock's results."""

import random
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import preshape
import pytest
import torch
import torch.distributed as dist
from preshape._patches import Patches

from tests.megatron_core import gpt, shims
from tests.megatron_core.gpt import Job
from tests.megatron_core.toy import OVERLAP, WIDTH, Toy, forward_step
from tests.plugin.ranks import logs, run, values


def batches(*lengths):
    return [torch.randn(length, 1, WIDTH) for length in lengths]


def counted(toy, calls):
    toy.stages[0].decoder.register_forward_hook(lambda *_: calls.update(["forwards"]))
    return toy


def listed(outputs):
    return [each.tolist() for each in outputs]


def rerun(calls):
    """Megatron-LM's iterator has no `__iter__`, and is rewound to run a step again."""
    from megatron.core import rerun_state_machine as reruns

    reruns.get_rerun_state_machine().set_mode(reruns.RerunMode.VALIDATE_RESULTS)
    toy, given = counted(Toy("1F1B"), calls), batches(3, 4, 5, 6)
    data, found = reruns.RerunDataIterator(iter(given)), []
    for move in (data.advance, data.rewind, data.advance):
        move()
        found += listed(toy.step(given[:2], data_iterator=data))
    return found


def offloaded_gradients(calls):
    """verl frees the memory of the gradient buffers for a forward-only step."""
    toy = counted(Toy("1F1B"), calls)
    toy.stages[0].decoder.weight.main_grad = gradient = torch.ones(1 << 20)
    gradient.untyped_storage().resize_(0)
    return listed(toy.step(batches(3, 4), training=False))


def evaluation_after_training(calls):
    """Megatron-LM zeroes the gradient buffers only when the next training step starts."""
    toy = counted(Toy("1F1B"), calls)
    toy.stages[0].decoder.weight.main_grad = gradient = torch.ones(1)
    return listed(toy.step(batches(3, 4), training=False)), gradient.item()


def several_outputs(calls):
    """verl's last stage hands a dict to its loss function."""
    toy = counted(Toy("1F1B", num_moe_experts=2), calls)

    def step(data, model):
        output, loss = forward_step(data, model)
        return ({"logits": output}, lambda y: loss(y["logits"])) if model.index else (output, loss)

    return listed(toy.step(batches(3, 4), forward_step_func=step))


def compiled_model(calls):
    """A compiled module has a `__len__` that raises."""
    toy = counted(Toy("1F1B"), calls)
    model = torch.compile(toy.stages[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        return listed(toy.step(batches(3, 4), model=model))


def inference_mode(calls):
    rows = [0]
    toy, found = counted(Toy("1F1B", lambda _, x: x.repeat(1 + rows[0], 1, 1)), calls), []
    for rows[0] in (0, 0, 1):
        with torch.inference_mode():
            found += listed(toy.step(batches(3, 4), training=False))
    return found


def beside_stock(work):
    shims.install()
    torch.manual_seed(0)
    stock, runs = gpt.observed(work), []
    for options in ({"log": "info"}, {"prime": 1}):
        torch.manual_seed(0)
        runs.append(gpt.observed(work, **options))
        assert runs[-1].results == stock.results and runs[-1].calls["shapes"] == 0
    return [each.calls["forwards"] - stock.calls["forwards"] for each in runs]


@pytest.mark.quick
@pytest.mark.parametrize(
    "work",
    [
        rerun,
        offloaded_gradients,
        evaluation_after_training,
        several_outputs,
        compiled_model,
        inference_mode,
    ],
)
def test_the_job_equals_stock_and_can_be_primed(work):
    outcomes = run(2, beside_stock, work, timeout=20)
    assert values(outcomes) == [[0, 1]] * 2
    assert "[warning] preshape" not in logs(outcomes)


def with_subclass_of_ddp():
    from megatron.core import distributed

    gpt.set_up(2)
    distributed.DistributedDataParallel = type("DDP", (distributed.DistributedDataParallel,), {})
    job = Job(steps=(True, True), ddp={"overlap_grad_reduce": True})
    return [gpt.observed(partial(gpt.train, job), **each) for each in ({}, {"prime": 1})]


def test_a_subclass_of_ddp_such_as_nemos_is_primed():
    for stock, primed in values(run(4, with_subclass_of_ddp)):
        assert primed.results == stock.results
        assert primed.calls["forwards"] == stock.calls["forwards"] + 1


def evaluating_on_one_replica():
    from megatron.core import parallel_state

    gpt.set_up(2)
    steps = (True, True) if parallel_state.get_data_parallel_rank() else (True, False, True)
    work = partial(gpt.train, Job(steps=steps))
    assert gpt.observed(work, prime=1).results == gpt.observed(work).results


def test_one_data_parallel_replica_may_evaluate_alone():
    run(4, evaluating_on_one_replica, timeout=20)


def wrapped_later(schedule, ranks, name, **options):
    """As a profiler does, some ranks wrap a method for a few steps."""

    def steps(_calls):
        toy = Toy(schedule)
        original = getattr(kind := type(toy.communicator), name)
        for step, training in enumerate([True, True, False, True, False]):
            with Patches() as patches:
                if step in (1, 2) and dist.get_rank() in ranks:
                    patches.set(kind, name, lambda *args, **kwargs: original(*args, **kwargs))
                toy.checked_step([3 + step, 7, 5], training)

    return [each["mode"] for each in gpt.observed(steps, **options).report]


def each_wrapping():
    shims.install()
    planned, left = ["planned"] * 5, ["planned", "fallback", "fallback", "planned", "planned"]
    for schedule in ("1F1B", "interleaved with overlap"):
        for ranks, modes in (([0], left), ([0, 1, 2], left), ([1], planned)):
            for name in ("recv_forward", "_communicate"):
                assert wrapped_later(schedule, ranks, name, prime=1) == modes
    with pytest.raises(preshape.Error, match=r"_communicate has been replaced \(PRESHAPE_STRICT"):
        wrapped_later("1F1B", [0], "_communicate", strict=True)


@pytest.mark.quick
def test_all_ranks_follow_the_first_when_an_obstacle_comes_in_a_later_step():
    assert logs(run(3, each_wrapping)).count("such steps run without preshape") == 8


def wrapped_in_shadow_mode():
    shims.install()
    return wrapped_later("1F1B", [0], "recv_forward", log="info")


def test_shadow_mode_ends_on_all_ranks_at_such_an_obstacle():
    modes = values(run(3, wrapped_in_shadow_mode, PRESHAPE="shadow"))
    assert modes == [["shadow"] + ["stock"] * 4] * 3


def with_plain_object(varies):
    shims.install()

    def steps(_calls):
        toy = Toy("1F1B", variable_seq_lengths=varies)
        model = toy.stages[0] if dist.get_rank() else SimpleNamespace(module=toy.stages[0])
        step = lambda data, _: forward_step(data, toy.stages[0])  # noqa: E731
        for _ in range(2):
            toy.checked_step([5, 5], model=model, forward_step_func=step)

    gpt.observed(steps, log="info")


@pytest.mark.parametrize("varies", [False, True])
def test_a_model_need_not_be_a_module(varies):
    assert logs(run(2, with_plain_object, varies)).count("is not a torch.nn.Module") == 1


def with_failing_steps(varies, options):
    shims.install()

    def check_gradients(*_, **__):
        raise FloatingPointError

    def steps(_calls):
        toy = Toy("1F1B", variable_seq_lengths=varies)
        for failing in ([1], [], [0, 1], [0], []):
            toy.config.finalize_model_grads_func = None
            if dist.get_rank() in failing:
                toy.config.finalize_model_grads_func = check_gradients
            with suppress(FloatingPointError):
                toy.checked_step([5, 5 + varies])
            toy.stages[0].zero_grad()
            toy.checked_step([5, 5, 5], training=False)

    gpt.observed(steps, **options)


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("options", [{"log": "info"}, {"prime": 1}])
def test_a_trainer_may_skip_a_step_that_raised_on_some_ranks(varies, options):
    run(2, with_failing_steps, varies, options, timeout=10)


def changing_steps(_calls):
    """An actor and a critic share the groups, and the trainer remakes those now and then."""
    draw, size = random.Random(0), dist.get_world_size()
    for _ in range(2):
        actor = Toy("interleaved with overlap", microbatch_group_size_per_vp_stage=size + 1)
        critic = Toy("interleaved", lambda _, x: x[1:] * 1, **OVERLAP)
        reference = Toy("1F1B", variable_seq_lengths=False)
        for toy in (critic, reference):
            toy.groups = actor.groups
            toy.communicator = type(toy.communicator)(actor.groups.pp, toy.config)
        for _ in range(12):
            toy = draw.choice([actor, critic, reference])
            count = (size + (toy is actor)) * draw.randint(1, 3)
            lengths = [9 if toy is reference else draw.randint(9, 30) for _ in range(count)]
            toy.checked_step(lengths, training=draw.random() < 0.5)
        dist.barrier()
        dist.destroy_process_group(actor.groups.pp)


def changing(options):
    shims.install()
    return gpt.observed(changing_steps, **options)


@pytest.mark.parametrize("options", [{"log": "info"}, {"prime": 1}])
def test_models_modes_groups_and_numbers_of_microbatches_may_change(options):
    outcomes = run(3, changing, options)
    assert [each.calls["shapes"] for each in values(outcomes)] == [0] * 3
    assert "[warning] preshape" not in logs(outcomes)
