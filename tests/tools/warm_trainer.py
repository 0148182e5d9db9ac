"""A trainer that knows nothing of preshape. Its arguments are a schedule and some quirks."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

name, *quirks = sys.argv[1:]
on_gpu = torch.cuda.is_available()
if on_gpu:
    os.environ["NCCL_HOSTID"] = os.environ["RANK"]  # Lets ranks share a GPU.
    torch.cuda.set_device(0)
device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
dist.init_process_group("nccl" if on_gpu else "gloo")
mesh = init_device_mesh(device.type, (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
rank = mesh.get_local_rank("pp")
width = [12 if dist.get_rank() == 0 else None]
dist.broadcast_object_list(width)


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Part(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.table = index, nn.Embedding(50, width[0])
        self.block = Block(width[0], width[0])

    def forward(self, x, ids=None):
        x, ids = (self.table(x), x) if ids is None else (x + self.table(ids), ids)
        if "routes" in quirks and self.index == 1:
            counts = torch.ones(mesh["dp"].size(), dtype=torch.long, device=device)
            dist.all_to_all_single(counts, counts.clone(), group=mesh.get_group("dp"))
        if "branches" in quirks and self.index == 0 and x.sum() > 1e9:
            x = -x
        if "crashes" in quirks and self.index == 1:
            raise ValueError("no such \x1b expert")
        return (self.block(x), ids) if self.index + 1 < count else self.block(x).sum(-1)


own = {"1F1B": [rank], "Interleaved1F1B": [rank, rank + 2], "ZBVZeroBubble": [rank, 3 - rank]}[name]
count, stages = 2 * len(own), []
for index in own:
    torch.manual_seed(index)
    part = Part(index).to(device)
    if "compiled" in quirks:
        part.block.compile(backend="aot_eager" if "uncached" in quirks else "inductor")
    if mesh["dp"].size() > 1:
        fully_shard(part, mesh=mesh["dp"])
    stages.append(PipelineStage(part, index, count, device, group=mesh.get_group("pp")))
schedule = get_schedule_class(name)(stages[0] if count == 2 else stages, 2, loss_fn=nn.MSELoss())
optimizer = torch.optim.SGD([p for stage in stages for p in stage.submod.parameters()], 0.01)
if "rotates" in quirks and dist.get_rank() == 0:
    import torch.distributed.checkpoint as dcp

    for _ in range(2):  # The first is dropped, and so is no further schedule.
        evaluation = get_schedule_class("GPipe")(stages[0], 2)
    Path("log").rename("log.1")
    shutil.rmtree("saved")
    Path("saved").mkdir()
    torch.save(width, "saved/weights")
    dcp.save(part.state_dict(), checkpoint_id="saved/next", no_dist=True)
if "rotates" in quirks:
    from safetensors.torch import save_file

    assert torch.load("saved/weights") == width
    save_file({"width": torch.tensor(width)}, "model.safetensors")
if "hangs" in quirks:
    helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path("started").write_text(f"{os.getpid()} {helper.pid}\n")
    time.sleep(600)
try:
    for length in (9, 17, 6) if "varies" in quirks else (9, 9):
        ids = torch.arange(4 * length, device=device).view(4, length) % 50
        if "alone" in quirks:
            stages[0].submod(ids)[0].sum().backward()
        else:
            schedule.step(*[ids][rank:], target=ids.float())
        optimizer.step()
        optimizer.zero_grad()
    for stage in stages:
        stage.submod.eval()
    if "evaluates" in quirks:
        with torch.no_grad():
            schedule.eval(*[ids][rank:], target=ids.float())
finally:
    counts = torch._dynamo.utils.counters["inductor"]
    compiled = [counts["fxgraph_cache_hit"], counts["fxgraph_cache_miss"]]
    Path(f"checkpoint{dist.get_rank()}").write_text(json.dumps(compiled))
dist.barrier()
dist.destroy_process_group()
