"""A trainer that knows nothing of preshape. Its first attempt dies in its second step."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store, rank, size = next(dist.rendezvous("env://"))
# Gloo cannot connect over the keys of an earlier attempt.
dist.init_process_group(
    "gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size
)
stage = PipelineStage(torch.nn.Linear(4, 4), rank, 2, torch.device("cpu"))
schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, _: output.sum())
for length in (3, 5, 7):
    if (attempt, rank, length) == (0, 1, 5):
        sys.exit("the first attempt dies")
    inputs = () if rank else (torch.ones(4, length, 4),)
    output = schedule.step(*inputs, target=torch.ones(4))
    if rank:
        print(attempt, list(output.shape), flush=True)
dist.barrier()
dist.destroy_process_group()
