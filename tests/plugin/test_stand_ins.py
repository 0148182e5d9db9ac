"""What only the STAND-INS for a GPU and for NCCL can show, and that they are strict enough to."""

import os

import preshape
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests import stand_in
from tests.plugin.ranks import launch, run, values
from tests.plugin.trainer import Trainer, boundaries, data, layers, own_device, records

pytestmark = pytest.mark.stand_in
SCHEDULES = {"GPipe": 1, "1F1B": 1, "Interleaved1F1B": 2, "LoopedBFS": 2}
SCHEDULES |= {"InterleavedZeroBubble": 2, "ZBVZeroBubble": 2, "DualPipeV": 2}


def watched(schedule, per_link, enabled):
    if enabled:
        preshape.enable()
    dist.config.pipeline_per_edge_p2p = per_link
    native, count = stand_in.native(), dist.get_world_size() * SCHEDULES[schedule]
    trainer = Trainer(layers(*[None] * count), schedule, 6, device=own_device())
    at_first_forward = []
    hook = trainer.stages[0].submod.register_forward_pre_hook
    hook(lambda *_: at_first_forward.append(native.connections()))
    trainer.step(data(12))
    inputs, target = data(12).to(own_device()), torch.randn(12).to(own_device())
    reads = native.host_reads()
    for _ in range(2):
        trainer.run(inputs, target=target)
    return native.host_reads() - reads, at_first_forward[-6 * 3], native.connections()


@pytest.mark.parametrize("per_link", [False, True], ids=["one communicator", "one for each link"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_links_are_up_before_the_first_microbatch_and_no_step_reads_the_device(
    schedule, per_link, tmp_path
):
    ours = values(
        run(3, watched, schedule, per_link, True, PRESHAPE_REPORT=tmp_path, backend=stand_in.NAME)
    )
    stock = values(run(3, watched, schedule, per_link, False, backend=stand_in.NAME))
    for (reads, early, late), (_, _, theirs) in zip(ours, stock, strict=True):
        assert (reads, early) == (0, late)
        assert {name for name in late if name.startswith("communicator")} == {
            name for name in theirs if name.startswith("communicator")
        }
    assert boundaries(tmp_path, "state") == ["inferred"] * 3
    assert all(step["seconds"] > 0 for step in records(tmp_path, 2))


def inputs_on_the_host(kind):
    preshape.enable()
    device = own_device()
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]

    def wrap(module):
        if kind == "FSDP2":
            return fully_shard(module, mesh=DeviceMesh.from_group(alone, device.type))
        return DistributedDataParallel(module, [device], process_group=alone, init_sync=False)

    def masked(layer, x, mask):
        return layer.map(x) * mask

    trainer = Trainer(layers(masked, masked), device=device, wrap=wrap)
    inputs, mask, target = data(), data(), torch.randn(8).to(device)
    losses = trainer.run(inputs, train=False, target=target, mask=mask)
    expected = trainer.run_reference(inputs.to(device), target, {"mask": mask.to(device)})
    torch.testing.assert_close(losses, expected if dist.get_rank() else [])


@pytest.mark.parametrize("kind", ["DDP", "FSDP2"])
def test_inputs_that_a_wrapper_moves_to_the_device_are_traced(kind, tmp_path):
    run(2, inputs_on_the_host, kind, PRESHAPE_REPORT=tmp_path, backend=stand_in.NAME)
    assert boundaries(tmp_path, "state") == ["inferred"]


def misuse(kind):
    rank, tensor = dist.get_rank(), torch.ones(2, device=own_device())
    if kind == "fork":
        if (child := os.fork()) == 0:
            with pytest.raises(RuntimeError, match="forked child"):
                tensor + 1
            os._exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if kind == "read":
        before = stand_in.native().host_reads()
        _ = (tensor * 2).sum().item(), tensor.cpu(), torch.accelerator.synchronize()
        return stand_in.native().host_reads() - before
    if kind == "split":
        return dist.split_group(split_ranks=[[0, 1]])
    if kind == "size":
        return dist.recv(tensor[:1], 0) if rank else dist.send(tensor, 1)
    dist.send(tensor, 1 - rank)


@pytest.mark.parametrize(
    ("kind", "value", "error"),
    [
        ("fork", 7, ""),
        ("read", 3, ""),
        ("split", None, "cannot be split"),
        ("size", None, "8 bytes were sent to a receive of 4"),
        ("both send first", None, "deadlock"),
    ],
)
def test_the_stand_ins_notice(kind, value, error):
    outcome = launch(2, misuse, kind, backend=stand_in.NAME, timeout=2)[1]
    assert outcome.value == value and error in outcome.error, outcome.log
