"""A compiled trainer of two stages, whose graphs name their process groups. It knows nothing of
preshape. Its arguments are the sizes of its tensor-parallel and expert-parallel groups."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

tensor, expert = map(int, sys.argv[1:3])
device = torch.device("cpu")
dist.init_process_group("gloo", device_id=torch.device("cpu", 0))
sizes = {"dp": dist.get_world_size() // (2 * expert * tensor), "pp": 2, "ep": expert, "tp": tensor}
# DeviceMesh splits a bound group only on an accelerator, so the CPU poses as one for a moment.
accelerator = torch.accelerator.is_available, torch.accelerator.current_accelerator
torch.accelerator.is_available, torch.accelerator.current_accelerator = lambda: True, lambda: device
mesh = init_device_mesh(
    "cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes), backend_override={"ep": "gloo"}
)
torch.accelerator.is_available, torch.accelerator.current_accelerator = accelerator
experts = mesh.get_group("ep")


class Block(nn.Sequential):
    def forward(self, x):
        if expert > 1:
            x = all_to_all_single_autograd(x, None, None, experts)
        return super().forward(x)


torch.manual_seed(0)
block = Block(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
block.compile()
index = mesh.get_local_rank("pp")
stage = PipelineStage(block, index, 2, device, group=mesh.get_group("pp"))
batch = torch.randn(8, 8)
Schedule1F1B(stage, 2, loss_fn=nn.MSELoss()).step(*[batch][index:], target=batch)
counts = torch._dynamo.utils.counters["inductor"]
outcome = {name: counts[f"fxgraph_cache_{name}"] for name in ("hit", "miss", "bypass")}
outcome["group"] = mesh.get_group("tp").group_name
Path(f"outcome{dist.get_rank()}").write_text(json.dumps(outcome))
dist.barrier()
dist.destroy_process_group()
