"""What preshape does not know is left to Megatron, with one warning."""

import inspect
from functools import partial

import preshape
import pytest
import torch.distributed as dist
from preshape._patches import Patches

from tests.megatron_core import gpt, shims
from tests.megatron_core.toy import Toy
from tests.plugin.ranks import run, values


def two_steps(toy, **arguments):
    for lengths in ([3, 4], [5, 6]):
        toy.checked_step(lengths, **arguments)


def subclass(_calls):
    toy = Toy("1F1B")
    toy.communicator.__class__ = type("Custom", (type(toy.communicator),), {})
    two_steps(toy)


def foreign(_calls):
    toy = Toy("1F1B")
    inner = toy.communicator
    toy.communicator = type("Foreign", (), {"__getattr__": lambda _, n: getattr(inner, n)})()
    two_steps(toy)


def wrapped_group(_calls):
    """As in slime, PyTorch's functions are patched to unwrap the trainer's kind of group."""
    toy = Toy("1F1B")
    inner, operation = toy.groups.pp, dist.P2POp
    methods = {"rank": inner.rank, "size": inner.size}
    toy.communicator.pp_group = type("Reloadable", (), methods)()
    with Patches() as patches:
        patches.set(dist, "P2POp", lambda *args: operation(*args[:3], inner))
        two_steps(toy)


def replaced(_calls):
    toy = Toy("1F1B")
    kind = type(toy.communicator)
    original = kind._communicate
    with Patches() as patches:
        patches.set(kind, "_communicate", lambda *args, **kwargs: original(*args, **kwargs))
        two_steps(toy)


def adjusted(_calls):
    two_steps(Toy("1F1B"), adjust_tensor_shapes_fn=lambda *shapes: shapes)


def own_schedule(_calls):
    from megatron.core import pipeline_parallel
    from megatron.core.pipeline_parallel import schedules

    plain = schedules.forward_backward_pipelining_without_interleaving.__wrapped__
    with Patches() as patches:
        patches.set(pipeline_parallel, "get_forward_backward_func", lambda *_: plain)
        two_steps(Toy("1F1B"))


REASONS = {
    subclass: "Megatron communicates through a Custom",
    foreign: "Megatron communicates through a Foreign",
    wrapped_group: "Megatron communicates through a Reloadable",
    replaced: "Megatron's _communicate has been replaced",
    adjusted: "adjust_tensor_shapes_fn may change what Megatron sends",
    own_schedule: "Megatron exchanges shapes outside the schedules that it ships",
}


def each_unknown():
    shims.install()
    for work, reason in REASONS.items():
        assert gpt.observed(work, log="info").calls["shapes"] == 8
        with pytest.raises(preshape.Error, match=f"{reason}.*PRESHAPE_STRICT"):
            gpt.observed(work, strict=True)
    known = gpt.observed(lambda _: two_steps(Toy("1F1B")), strict=True)
    assert known.calls["shapes"] == 0


@pytest.mark.quick
def test_an_unknown_communicator_or_schedule_is_left_alone():
    first, second = run(2, each_unknown)
    for reason in REASONS.values():
        assert first.log.count(reason) == 1 >= second.log.count(reason), reason


def with_version(minor):
    shims.install()
    from megatron.core.pipeline_parallel import schedules
    from preshape._megatron import hooks

    # This process has installed the host already, so it starts again.
    for name in hooks._SCHEDULES:
        setattr(schedules, name, inspect.unwrap(getattr(schedules, name)))
    kind = schedules.P2PCommunicator
    kind._communicate_shapes = inspect.unwrap(kind._communicate_shapes)
    hooks._VERSION = 0, minor
    preshape._trainers._host_megatron()
    steps = partial(gpt.observed, lambda _: two_steps(Toy("1F1B")))
    assert steps(log="info").calls["shapes"] == 8
    with pytest.raises(preshape.Error, match="PRESHAPE_STRICT"):
        steps(strict=True)


@pytest.mark.parametrize("minor", [15, 22])
def test_an_unknown_version_is_left_alone(minor):
    for outcome in run(2, with_version, minor):
        assert outcome.log.count("cannot be hosted: preshape knows 0.16 to 0.21") == 1


def shadowed():
    shims.install()

    def steps(_calls):
        rows = [0]
        toy = Toy("interleaved with overlap", lambda i, x: x.repeat(1 + rows[0], 1, 1))
        for step, rows[0] in enumerate([0, 0, 1]):
            toy.checked_step([3 + step, 7 + step])

    return gpt.observed(steps, log="info")


def test_shadow_mode_compares_forecasts_and_lets_megatron_exchange_shapes():
    outcomes = run(2, shadowed, PRESHAPE="shadow")
    first = values(outcomes)[0]
    assert first.calls["shapes"] == first.calls["tensors"] > 0
    assert [each["shadow"]["agrees"] for each in first.report] == [True, True, False]
    assert first.total("headers", step=1) == 0
    assert outcomes[0].log.count("shadow: the plan disagrees at") == 1
