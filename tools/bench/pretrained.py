"""preshape.from_pretrained on 4 ranks, against from_pretrained on each rank and a split by hand.

memory  The rise of each rank's peak resident memory while it loads and then saves, as a multiple
        of its own weights. Mapped files count.
time    A second launch, from the model's name until the slowest rank can call `step`, and until
        that step has ended. The peer runs under stock PyTorch and leaves a tied embedding untied.

Both start with PyTorch and transformers imported, and the files downloaded. Run it from the
project's root, with PYTHONPATH=.
"""

from __future__ import annotations

import argparse
import os
import re
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import preshape
import torch
import torch.distributed as dist
import transformers
from ranks import on_ranks, ratios, spread
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoModelForCausalLM

from examples.hand_split import Part, next_token_loss

RANKS = 4
transformers.logging.disable_progress_bar()


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def load(variant: str, args: argparse.Namespace) -> tuple[Any, Any]:
    """This rank's stage, and preshape's model if it has made one."""
    if variant == "preshape":
        mesh = init_device_mesh("cpu", (RANKS,))
        model = preshape.from_pretrained(args.model, RANKS, mesh, dtype=args.dtype)
        return model.stages[0], model
    whole = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    part = Part(whole.train(), dist.get_rank(), RANKS)
    return PipelineStage(part, dist.get_rank(), RANKS, torch.device("cpu")), None


def memory(variant: str, args: argparse.Namespace, folder: str) -> tuple[int, int]:
    """The rise of the peak, and the size of the rank's own weights."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    stage, model = load(variant, args)
    if model is not None:
        model.save_pretrained(folder)
    return resident("VmHWM") - before, sum(each.nbytes for each in stage.submod.parameters())


def seconds(variant: str, args: argparse.Namespace) -> tuple[float, float]:
    ids = torch.arange(RANKS * 32).view(RANKS, 32)
    dist.barrier()
    began = time.perf_counter()
    stage, model = load(variant, args)
    schedule = Schedule1F1B(stage, RANKS, loss_fn=next_token_loss)
    if model is not None:
        preshape.attach(schedule, model.plan)
    ready = time.perf_counter() - began
    dist.barrier()
    schedule.step(*[ids] * stage.is_first, target=ids, return_outputs=False)
    return ready, time.perf_counter() - began


def entries(cache: str) -> dict[str, int]:
    """An entry that is written again is a new file, with another inode."""
    return {path.name: path.stat().st_ino for path in Path(cache).iterdir()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Llama-like")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=["memory", "time"])
    args = parser.parse_args()
    # The ranks are forked, so they need not import the model's code again.
    getattr(transformers, transformers.AutoConfig.from_pretrained(args.model).architectures[0])
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        os.environ["PRESHAPE_CACHE_DIR"] = cache
        launches = {"first launch": "preshape", "second launch": "preshape", "by hand": "peer"}
        for title, variant in launches.items() if args.only != "time" else ():
            rises = on_ranks(RANKS, partial(memory, variant, args, folder))
            shown = [f"{rise / own:.2f} ({rise >> 20} of {own >> 20} MiB)" for rise, own in rises]
            print(f"memory, {title:14}", ", ".join(shown), flush=True)
        if args.only == "memory":
            return

        first = on_ranks(RANKS, partial(seconds, "preshape", args))
        on_ranks(RANKS, partial(seconds, "peer", args))
        if args.only == "time":
            print(f"the first launch was ready after {max(first)[0]:.1f} s")
        kept = entries(cache)
        times: dict[str, list[list[float]]] = {"preshape": [], "peer": []}
        for run in range(args.runs):
            for variant in list(times)[:: -1 if run % 2 else 1]:
                each = on_ranks(RANKS, partial(seconds, variant, args))
                times[variant].append([max(column) for column in zip(*each, strict=True)])
        print(
            f"cache entries written by later launches: {len(entries(cache).items() - kept.items())}"
        )
    for at, title in enumerate(["ready to step", "first step ended"]):
        ours, peer = ([run[at] for run in times[variant]] for variant in times)
        print(
            f"{title:17} preshape {spread(ours)} s, by hand {spread(peer)} s, "
            f"ratio {ratios(ours, peer)}"
        )


if __name__ == "__main__":
    main()
