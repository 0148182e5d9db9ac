"""Real architectures on 2 x 2 ranks, built from their archives, with each block wrapped."""

import preshape
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from tests.plugin.ranks import run, values
from tests.shape_infer.rules.architectures import ARCHITECTURES, build, make_inputs, prepare

NAMES = ["llama", "gpt2", "gemma2", "bloom", "bert", "t5", "bart", "mixtral", "vit", "whisper"]
NAMES += ["convnext", "timm/test_resnet"]


def loss_of(output, _target):
    return (output.float() - torch.linspace(0, 1, output.shape[-1])).square().mean()


def wrap_blocks(stage, model, mesh):
    """Returns the number of blocks."""
    lists = {
        name
        for name, item in model.named_modules()
        if isinstance(item, nn.ModuleList | nn.Sequential)
    }
    held = [name for name, item in stage.named_modules() if list(item.parameters())]
    blocks = [name for name in held if name.rpartition(".")[0] in lists]
    for name in reversed(blocks):
        stage.set_submodule(
            name, fully_shard(checkpoint_wrapper(stage.get_submodule(name)), mesh=mesh)
        )
    fully_shard(stage, mesh=mesh)
    return len(blocks)


def train(name, archive, split, mesh):
    model, rank = build(name), mesh.get_local_rank("pp")
    plan = preshape.plan(archive, split=[split])
    module = preshape.stage_module(archive, plan, rank)
    blocks = wrap_blocks(module, model, mesh["dp"])
    stage = PipelineStage(module, rank, 2, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, 2, loss_fn=loss_of)
    preshape.attach(schedule, plan)
    inputs = [tensor for tensor, _ in make_inputs(ARCHITECTURES[name][0], 8, 6).values()]
    own = [tensor.chunk(2)[mesh.get_local_rank("dp")] for tensor in inputs]
    schedule.step(*(own if rank == 0 else ()), target=torch.zeros(4))
    for part in zip(*(tensor.chunk(4) for tensor in inputs), strict=True):
        (loss_of(model(*part), None) / 4).backward()
    scale = max(p.grad.norm() for p in model.parameters() if p.grad is not None)
    for key, parameter in module.named_parameters():
        expected = model.get_parameter(key.replace("._checkpoint_wrapped_module", "")).grad
        if expected is None:
            assert parameter.grad is None, (name, key)
            continue
        error = (parameter.grad.full_tensor() - expected).norm()
        tolerance = 3e-2 if expected.dtype == torch.bfloat16 else 1e-4
        assert error <= tolerance * (expected.norm() + 1e-2 * scale), (name, key)
    return blocks


def train_all(cases):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    counts = [train(*case, mesh) for case in cases]
    dist.barrier()
    return counts


def test_sharded_and_checkpointed_blocks_get_the_gradients_of_one_process():
    cases = []
    for name in NAMES:
        archive, record = prepare(name)
        cases.append((name, archive, record["blocks"][-1]))
    assert all(map(all, values(run(4, train_all, cases, timeout=120))))
