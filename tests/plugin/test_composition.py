"""Pipelines of 2 stages on 4 ranks, whose stages are sharded or replicated."""

import inspect
import time

import preshape
import pytest
import torch
import torch.distributed as dist
from preshape._core.priming import replicas
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from tests.plugin.ranks import launch, logs, run, values
from tests.plugin.test_tracing import branches
from tests.plugin.trainer import WIDTH, Layer, Trainer, data, state_of

DTENSOR_BOUNDARIES = "get_mesh" in inspect.signature(PipelineStage).parameters


def feed_forward(layer, x):
    x = layer.down(layer.map(x).relu())
    return x.full_tensor() if layer.last and isinstance(x, DTensor) else x


def parallelize(kind, mesh, module):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(module, process_group=mesh.get_group())
    if kind == "fsdp":
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        fully_shard(module.map, mesh=mesh, mp_policy=policy)
        return fully_shard(module, mesh=mesh, mp_policy=policy)
    boundary = Shard(1) if kind == "sequence" else Replicate()
    styles = {
        "map": ColwiseParallel(input_layouts=boundary if module.last else Replicate()),
        "down": RowwiseParallel(output_layouts=boundary, use_local_output=kind == "tensor_local"),
    }
    return parallelize_module(module, mesh, styles)


def build(kind, first=feed_forward):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "inner"))
    modules = [
        Layer(function, down=nn.Linear(WIDTH, WIDTH), last=last)
        for function, last in ((first, False), (feed_forward, True))
    ]
    options = {"get_mesh": lambda *_: mesh["inner"]} if DTENSOR_BOUNDARIES else {}
    wrap = lambda module: parallelize(kind, mesh["inner"], module)  # noqa: E731
    return Trainer(modules, group=mesh.get_group("pp"), wrap=wrap, **options), mesh


def gradients(trainer):
    return [tensor.tolist() for tensor in state_of(trainer.modules[trainer.mine[0]])]


def train(kind, prime):
    if prime is not None:
        preshape.enable(strict=True, prime=prime)
    trainer, mesh = build(kind)
    if kind in ("fsdp", "ddp"):
        torch.manual_seed(mesh.get_local_rank("inner"))
    losses = [loss.item() for _ in range(2) for loss in trainer.run(data(8, 6))]
    return losses, gradients(trainer), trainer.counts


@pytest.mark.parametrize("kind", ["fsdp", "ddp", "tensor_local", "tensor", "sequence"])
def test_gradients_match_stock_with_no_probe(kind):
    if kind in ("tensor", "sequence") and not DTENSOR_BOUNDARIES:
        pytest.skip("this PyTorch cannot send a DTensor without preshape")
    stock = values(run(4, train, kind, None))
    for prime in (0, 1):
        for ours, theirs in zip(values(run(4, train, kind, prime)), stock, strict=True):
            torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-5, atol=1e-7)
            assert (ours[2]["extra_forwards"], theirs[2]["extra_forwards"]) == (prime, 1)
            assert not (prime and ours[2]["traces"]), "the second start is warm"


def uneven_sequence():
    preshape.enable(strict=True)
    trainer, _ = build("sequence")
    # Before 2.12, PyTorch's own linear layer fails on a DTensor gathered from uneven shards.
    for length in (6, 7, 10, 5) if DTENSOR_BOUNDARIES else (6, 8, 10, 4):
        trainer.step(data(8, length))


def test_a_dtensor_boundary_with_uneven_shards_matches_one_process():
    run(4, uneven_sequence)


def accumulate(first):
    preshape.enable(prime=1)
    trainer, _ = build("fsdp", first)
    batches = [data(8, 5), data(8, 9)]
    alone = []
    for batch in batches:
        trainer.stages[0].submod.zero_grad()
        trainer.run(batch)
        alone.append(state_of(trainer.stages[0].submod))
    trainer.stages[0].submod.zero_grad()
    trainer.run(batches[0])
    trainer.run(data(4, 3), train=False)
    trainer.schedule = type(trainer.schedule)(trainer.stages[0], 4, trainer.loss, scale_grads=False)
    trainer.run(batches[1])
    expected = [a + b for a, b in zip(*alone, strict=True)]
    assert all(tensor.any() for tensor in expected[:2])
    torch.testing.assert_close(state_of(trainer.stages[0].submod), expected)


@pytest.mark.parametrize("first", [feed_forward, branches])
def test_sharded_gradients_survive_a_change_of_length_or_mode(first):
    run(4, accumulate, first)


def disagree(what):
    odd = dist.get_rank() % 2
    preshape.enable(prime=int(what == "trace" or odd))
    trainer, _ = build("fsdp", branches if what == "trace" and odd else plain)
    trainer.run(data())
    return trainer.counts["extra_forwards"]


def plain(layer, x):
    return layer.map(x)


def test_ranks_that_share_a_stage_decide_alike():
    assert values(run(4, disagree, "prime")) == [0] * 4
    outcomes = run(4, disagree, "trace")
    assert values(outcomes) == [1] * 4
    assert logs(outcomes).count("cannot be traced") == 1


def placements(kind, enabled):
    if enabled:
        preshape.enable()
    trainer, _ = build(kind)
    seen = []
    module = trainer.stages[0].submod
    if trainer.stages[0].is_first:
        note = lambda gradient: seen.append(str(gradient.placements))  # noqa: E731
        module.register_forward_hook(lambda _m, _a, output: output.register_hook(note) and None)
    for _ in range(3):
        seen.clear()
        trainer.run(data(8, 6))
    return seen, gradients(trainer)


@pytest.mark.skipif(not DTENSOR_BOUNDARIES, reason="this PyTorch cannot send a DTensor itself")
@pytest.mark.parametrize("kind", ["tensor", "sequence"])
def test_a_gradient_keeps_the_placement_that_it_has_under_stock(kind):
    stock = values(run(4, placements, kind, False))
    for fixed in (0, 1):
        assert values(run(4, placements, kind, True, PRESHAPE_FIXED_SHAPES=fixed)) == stock


def summed_by_hand(layer, x):
    total = torch.ones(())
    dist.all_reduce(total, group=layer.mesh().get_group("inner"))
    if layer.logs:
        print(x.mean().item())
    return layer.map(x) * total


def hidden_collectives():
    preshape.enable(prime=1)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "inner"))
    odd = mesh.get_local_rank("inner")
    modules = [Layer(summed_by_hand, mesh=lambda: mesh, logs=odd) for _ in range(2)]
    trainer = Trainer(modules, group=mesh.get_group("pp"))
    trainer.step(data())
    trainer.step(data())


def test_collectives_of_a_stages_own_match_in_priming_though_one_replica_cannot_be_traced():
    assert "could not be primed" not in logs(run(4, hidden_collectives, timeout=20))


def fails_once(layer, x):
    if layer.failures and type(x) is torch.Tensor:
        raise torch.OutOfMemoryError(layer.failures.pop())
    return feed_forward(layer, x)


def out_of_memory(kind, prime, failing_ranks):
    preshape.enable(prime=prime)
    trainer, _ = build(kind, fails_once)
    failures = ["out of memory"] if prime and dist.get_rank() in failing_ranks else []
    type(trainer.modules[0]).failures = property(lambda _: failures)
    return [loss.item() for _ in range(2) for loss in trainer.run(data())], gradients(trainer)


@pytest.mark.parametrize(("kind", "failing_ranks"), [("fsdp", [0, 1]), ("ddp", [1])])
def test_running_out_of_memory_costs_the_priming_and_not_the_job(kind, failing_ranks):
    outcomes = run(4, out_of_memory, kind, 1, failing_ranks, timeout=20)
    assert "could not be primed: OutOfMemoryError" in logs(outcomes)
    assert values(outcomes) == values(run(4, out_of_memory, kind, 0, []))


def fails_alone():
    replicas._PATIENCE_SECONDS, began = 1, time.monotonic()
    with pytest.raises(RuntimeError) as caught:
        out_of_memory("fsdp", 1, [0])
    assert time.monotonic() - began < 60
    raise caught.value


def test_a_replica_that_fails_alone_between_collectives_stops_the_job_at_once():
    outcomes = launch(4, fails_alone, timeout=3600)
    assert "failed between two of a stage's collectives (OutOfMemoryError" in outcomes[0].error
    assert all("AssertionError" not in outcome.error for outcome in outcomes)


def reentrant(layer, x):
    return checkpoint(torch.tanh, layer.down(layer.map(x)), use_reentrant=True)


def backward_fails(prime):
    preshape.enable(prime=prime)
    trainer, _ = build("fsdp", reentrant)
    trainer.modules[1].function = reentrant
    return [loss.item() for _ in range(2) for loss in trainer.run(data())], gradients(trainer)


def test_a_backward_that_fails_in_priming_leaves_fsdp_usable():
    outcomes = run(4, backward_fails, 1, timeout=20)
    assert "stage 1 could not be primed" in logs(outcomes)
    assert values(outcomes) == values(run(4, backward_fails, 0))


def with_fake_peers():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    def uncounted(_group):
        raise RuntimeError("this back end has no sequence numbers")

    dist.ProcessGroup._get_sequence_number_for_group = uncounted
    mesh = DeviceMesh.from_group(dist.new_group(backend="fake"), "cpu")
    preshape.enable(prime=1)
    trainer = Trainer([Layer(), Layer()], wrap=lambda m: fully_shard(m, mesh=mesh), reference=False)
    trainer.run(data())
    return trainer.counts["extra_forwards"]


def test_priming_works_with_fake_peers_that_have_no_sequence_numbers():
    outcomes = run(2, with_fake_peers, timeout=20)
    assert values(outcomes) == [1, 1] and "could not be primed" not in logs(outcomes)


def with_swapped_weights(enabled):
    """As a trainer does that evaluates an average of its weights."""
    if enabled:
        preshape.enable()
    trainer, _ = build("fsdp")
    shards, losses = list(trainer.stages[0].submod.parameters()), []
    for training in (True, False, True, False, True):
        losses += trainer.run(data(), train=training)
        for shard in shards:
            shard.data.mul_(0.5)
    return [loss.item() for loss in losses]


def test_weights_that_change_after_an_evaluation_are_gathered_as_under_stock():
    assert values(run(4, with_swapped_weights, True)) == values(run(4, with_swapped_weights, False))
