"""The benchmark's trainer, with a fault that FAULT names. Most show only once it is measured."""

import os
import signal
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "tools/bench"))
import estimated_trainer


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

    def make_optimizer(*args):
        optimizer = torch.optim.SGD(*args, momentum=0.9)
        optimizer.register_step_post_hook(lambda *_: Path("stepped").touch())
        return optimizer

    if fault in ("raises", "dies", "recompiles"):
        estimated_trainer.Part.forward = faulty
    if fault == "hooks":
        torch.optim.AdamW = make_optimizer
    estimated_trainer.main()
