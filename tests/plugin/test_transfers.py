"""Schedules, gradients and process groups that are unusual, but that stock PyTorch accepts."""

import os
from datetime import timedelta

import preshape
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, schedules
from torch.utils.checkpoint import checkpoint

from tests.plugin.ranks import run, values
from tests.plugin.trainer import WIDTH, Layer, Trainer, boundaries, data, layers, loss_of


def parsed(rows):
    return {
        rank: list(map(schedules._Action.from_str, row.split())) for rank, row in enumerate(rows)
    }


def posted_ahead():
    """The second receive is posted before its sender can have run."""
    rows = [
        "0F0 0SEND_F0 0RECV_B0 0B0 0F1 0SEND_F1 0RECV_B1 0B1",
        "1RECV_F0 1RECV_F1 1F0 1B0 1SEND_B0 1F1 1B1 1SEND_B1",
    ]
    if hasattr(schedules._ComputationType, "WAIT_SEND_F"):
        rows = [rows[0] + " 0WAIT_SEND_F0 0WAIT_SEND_F1", rows[1] + " 1WAIT_SEND_B0 1WAIT_SEND_B1"]
    preshape.enable()
    trainer = Trainer(layers(None, None), microbatches=2)
    options = {"loss_fn": loss_of, "scale_grads": False}
    trainer.schedule = schedules._PipelineScheduleRuntime(trainer.stages, 2, **options)
    trainer.schedule._prepare_schedule_with_comms(parsed(rows), format="compute_comms")
    for length in (5, 5, 9):
        trainer.step(data(8, length))


def test_a_schedule_that_posts_receives_ahead_needs_no_header(tmp_path):
    for _ in ("cold", "warm"):
        run(2, posted_ahead, timeout=20, PRESHAPE_REPORT=tmp_path)
    assert not any(boundaries(tmp_path, "headers"))


def adjacent():
    """Stages 0 and 1 share a rank, under a schedule that sends from one to the other."""
    preshape.enable()
    trainer = Trainer(layers(None, None, None), "GPipe", 2, owners=[0, 0, 1])
    options = {"loss_fn": loss_of, "scale_grads": False}
    trainer.schedule = schedules.PipelineScheduleMulti(trainer.stages, 2, **options)
    order = parsed(["0F0 1F0 0F1 1F1 1B0 0B0 1B1 0B1", "2F0 2B0 2F1 2B1"])
    order[1] = [None, None, *order[1], None, None]
    trainer.schedule.pipeline_order = order
    for holder in (trainer.schedule, *trainer.stages):
        holder.stage_index_to_group_rank = dict(enumerate(trainer.owners))
    for length in (5, 7):
        trainer.step(data(8, length))


def test_adjacent_stages_on_one_rank_need_no_transfer():
    run(2, adjacent, timeout=20)


def gradient_dtype(sent, returned):
    def second(layer, hidden):
        hidden.grad_dtype = returned if hidden.is_leaf else sent
        return layer.map(hidden.float())

    def reference(layer, hidden):
        return layer.map(hidden.float())

    preshape.enable()
    modules = layers(lambda layer, x: layer.map(x).to(sent), second)
    trainer = Trainer(modules, tolerance={"rtol": 0.05, "atol": 0.05})
    trainer.reference[1].function = reference
    trainer.step(data())


@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_a_gradient_has_the_dtype_that_its_receiver_posted(dtypes):
    run(2, gradient_dtype, *dtypes, timeout=20)


def padded():
    def checked(group, tensors, *rest):
        assert not tensors[0].isnan().any()
        return send(group, tensors, *rest)

    # In this mode, new memory is filled with NaN.
    torch.use_deterministic_algorithms(True)
    send, dist.ProcessGroup.send = dist.ProcessGroup.send, checked
    preshape.enable()
    trainer = Trainer([Layer(lambda layer, x: layer.map(x[:, : layer.kept])), Layer()])
    for kept in (4, 2, 5):
        trainer.modules[0].kept = trainer.reference[0].kept = kept
        trainer.step(data())


def test_padding_is_initialised(tmp_path):
    run(2, padded, timeout=20, PRESHAPE_REPORT=tmp_path)
    assert boundaries(tmp_path, "corrections") == [0, 4, 4]


def largest_receive():
    def noted(group, tensors, *rest):
        sizes.append(tensors[0].numel())
        return receive(group, tensors, *rest)

    preshape.enable()
    sizes, receive, dist.ProcessGroup.recv = [], dist.ProcessGroup.recv, noted
    first = lambda layer, x: layer.map(x).repeat(1, int(os.environ["REPEATS"]), 1)  # noqa: E731
    Trainer(layers(first, None), "GPipe").step(data())
    return max(sizes)


def test_a_stale_forecast_allocates_nothing():
    for repeats in (1000, 1):
        assert run(2, largest_receive, REPEATS=repeats)[1].value == 2 * 5 * repeats * WIDTH


def with_a_new_group(folder):
    preshape.enable()
    trainer, rank = Trainer(layers(None, None)), dist.get_rank()
    trainer.step(data())
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=20), 2, rank)
    for length in (5, 7):
        trainer.step(data(8, length))


def test_a_schedule_outlives_its_process_group(tmp_path):
    run(2, with_a_new_group, tmp_path)


def two_schedules():
    preshape.enable()
    widths = [lambda layer, x, n=n: layer.map(x).repeat(1, n, 1) for n in (1, 3)]
    trainers = [Trainer(layers(function, None)) for function in widths]
    for trainer in (*trainers, trainers[0]):
        trainer.step(data())
    # Schedules that come and go take nothing from those that stay.
    for _ in range(12):
        Trainer(layers(None, None)).step(data())
    plans = [preshape.attach(trainer.schedule).plan() for trainer in trainers]
    assert [plan.boundaries((2, 5, WIDTH))[0][0]["shape"][1] for plan in plans] == [5, 15]


def test_each_schedule_of_a_group_has_its_own_plan():
    run(2, two_schedules)


def transposed_within_a_rank():
    def second(layer, x):
        return layer.map(x.transpose(0, 1).contiguous()).transpose(0, 1)

    def third(layer, x):
        return layer.map(x.transpose(0, 1).view(-1, WIDTH)).view(5, 2, WIDTH).transpose(0, 1)

    preshape.enable()
    Trainer(layers(None, second, third, None), "ZBVZeroBubble").step(data())


def test_adjacent_stages_on_one_rank_keep_their_strides():
    run(2, transposed_within_a_rank)


def checkpoints_after_a_frozen_stage(enabled):
    def second(layer, x):
        return layer.head(checkpoint(layer.map, x, use_reentrant=True))

    if enabled:
        preshape.enable()
    modules = [Layer().requires_grad_(False), Layer(second, head=nn.Linear(WIDTH, WIDTH))]
    hidden = torch.empty(2, 5, WIDTH, requires_grad=True)
    inputs = hidden if dist.get_rank() else hidden.detach()
    Trainer(modules, reference=False, input_args=inputs, output_args=hidden).run(data())
    return [None if p.grad is None else p.grad.tolist() for p in modules[1].parameters()]


def test_an_input_that_is_declared_to_need_a_gradient_does():
    stock, ours = (values(run(2, checkpoints_after_a_frozen_stage, on))[1] for on in (False, True))
    assert ours == stock and None not in stock


def schedule_for_each_length():
    preshape.enable()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    index, schedules = mesh.get_local_rank("pp"), {}
    module = nn.parallel.DistributedDataParallel(Layer(), process_group=mesh.get_group("dp"))
    for length in [(5, 7, 7), (5, 5, 7)][mesh.get_local_rank("dp")]:
        if length not in schedules:
            hidden = torch.empty(2, length, WIDTH, requires_grad=True)
            shapes = {"input_args": hidden if index else hidden.detach(), "output_args": hidden}
            group = mesh.get_group("pp")
            stage = PipelineStage(module, index, 2, torch.device("cpu"), group=group, **shapes)
            schedules[length] = Schedule1F1B(stage, 4, loss_of)
        schedules[length].step(*[data(8, length)][index:], target=torch.ones(8))


def test_replicas_may_start_a_schedule_at_different_steps():
    run(4, schedule_for_each_length, timeout=20)
