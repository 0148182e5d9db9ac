"""The benchmark's trainer, with the fault or the quirk that FAULT names."""

import os
import signal
import sys
from pathlib import Path

import preshape
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).parents[2] / "tools/bench"))
import estimated_trainer
from estimated_trainer import schedule_of


class Momentum(torch.optim.SGD):
    def step(self):
        (group,) = self.param_groups
        assert group["lr"] == 0 and all(weight.grad.min() > 0 for weight in group["params"])
        super().step()


def main():
    fault, forward = os.environ.get("FAULT"), estimated_trainer.Part.forward
    scale = torch.compile(lambda value, name: value * len(name), backend="eager")

    def faulty(part, value):
        is_measured = torch.autograd._profiler_enabled() and os.environ["RANK"] == "1"
        if is_measured and fault == "raises":
            raise IndexError("no more \x1b images")
        if is_measured and fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        return scale(forward(part, value), str(is_measured))

    def with_hook(*args):
        optimizer = Momentum(*args, momentum=0.9)
        optimizer.register_step_post_hook(lambda *_: Path("stepped").touch())
        return optimizer

    def on_copies(weights, rate):
        copies = [weight.detach().double().requires_grad_() for weight in weights]
        dropped = torch.optim.SGD(copies)
        dropped.cycle = dropped
        return Momentum(copies, rate, momentum=0.9)

    def replicated(part, *args, **kwargs):
        alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        return PipelineStage(DistributedDataParallel(part, process_group=alone), *args, **kwargs)

    def tied(*args):
        schedule, stages = schedule_of(*args)
        preshape.tie_weights(schedule, "model.embed_tokens.weight", "lm_head.weight")
        return schedule, stages

    if fault in ("raises", "dies", "recompiles"):
        estimated_trainer.Part.forward = faulty
    if fault == "hooks":
        torch.optim.AdamW = with_hook
    if fault == "copies":
        torch.optim.AdamW = on_copies
    if fault == "replicated":
        estimated_trainer.PipelineStage = replicated
    if fault == "tied":
        estimated_trainer.schedule_of = tied
    estimated_trainer.main()
