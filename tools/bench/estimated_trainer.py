"""The trainer of estimates.py: a transformers model with AdamW, split by hand. It does not call
preshape. Each rank prints, as JSON, the peak memory or the times of its steps.
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import gc
import json
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class
from transformers import LlamaForCausalLM, MixtralForCausalLM, Qwen2ForCausalLM

MODELS: dict[str, tuple[Any, dict[str, int]]] = {
    "dense": (LlamaForCausalLM, {"vocab_size": 512}),
    "experts": (MixtralForCausalLM, {"vocab_size": 512, "num_local_experts": 4}),
    "vocabulary": (Qwen2ForCausalLM, {"vocab_size": 151_936}),
}


class Part(nn.Module):
    """One stage's layers. The model's own forward runs them, with the rest removed."""

    def __init__(self, lm: Any, begin: int, end: int, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.model = copy.copy(lm.model)
        self.model._modules = dict(lm.model._modules, layers=lm.model.layers[begin:end])
        self.lm_head = lm.lm_head if is_last else nn.Identity()
        if not is_first:
            self.model.embed_tokens = None
        if not is_last:
            self.model.norm = nn.Identity()

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        name = "inputs_embeds" if self.model.embed_tokens is None else "input_ids"
        return self.lm_head(self.model(**{name: value}, use_cache=False).last_hidden_state)


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: torch.Tensor, forward: float, backward: float) -> torch.Tensor:
        context.seconds = backward
        time.sleep(forward)
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        time.sleep(context.seconds)
        return gradient, None, None


class SleepingLayer(nn.Module):
    """It sleeps equally long in its forward, its input's gradient and its weight's gradient."""

    def __init__(self, width: int, seconds: float) -> None:
        super().__init__()
        self.weight, self.seconds = nn.Parameter(torch.ones(width)), seconds

    def forward(self, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        weight = Sleep.apply(self.weight, 0, self.seconds)
        return Sleep.apply(value, self.seconds, self.seconds) * weight


def model_of(args: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    kind, sizes = MODELS[args.model]
    config = kind.config_class(
        hidden_size=args.width,
        intermediate_size=args.inner,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_hidden_layers=sum(args.blocks[0]),
        attn_implementation=args.attention,
        **sizes,
    )
    lm = kind(config).train()
    if args.checkpoint:
        lm.gradient_checkpointing_enable({"use_reentrant": False})
    for index, seconds in enumerate(args.sleep):
        lm.model.layers[index] = SleepingLayer(args.width, seconds)
    for layer in lm.model.layers if args.compile else ():
        layer.compile()
    return lm


def next_token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def schedule_of(args: argparse.Namespace, lm: Any, blocks: list[int], mesh: Any) -> tuple[Any, ...]:
    """Returns the schedule, and this rank's stages."""
    rank, ranks, count = mesh.get_local_rank("pp"), mesh["pp"].size(), len(blocks)
    is_v, begins, stages = args.schedule == "ZBVZeroBubble", [0, *accumulate(blocks)], []
    for index in [rank, count - 1 - rank] if is_v else range(rank, count, ranks):
        part = Part(lm, begins[index], begins[index + 1], index == 0, index == count - 1)
        for module in [*part.model.layers, part] if args.shards > 1 else ():
            # A split backward finds no gradient for a weight that was resharded after its forward.
            fully_shard(module, mesh=mesh["dp"], reshard_after_forward=False if is_v else None)
        stages.append(
            PipelineStage(part, index, count, torch.device("cpu"), group=mesh.get_group("pp"))
        )
    given = stages if count > ranks else stages[0]
    return get_schedule_class(args.schedule)(given, args.microbatches, next_token_loss), stages


def count_every_allocation() -> None:
    """Makes the CPU's allocator keep a total in all threads, even when no profiler is on."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage").value = True


def peak_bytes(step: Callable[[], Any]) -> int:
    """The allocator's highest total, with all that was allocated before the step."""
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.kineto_results.experimental_event_tree()
    for event in events:
        events += event.children
    return max(getattr(event.extra_fields, "total_allocated", 0) for event in events)


def read_arguments() -> argparse.Namespace:
    def numbers(text: str) -> list[int]:
        return list(map(int, text.split(",")))

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="dense")
    parser.add_argument("--schedule", default="1F1B")
    parser.add_argument("--blocks", type=numbers, nargs="+", help="cuts, which take turns")
    parser.add_argument("--lengths", type=numbers, default=[32])
    parser.add_argument("--sleep", type=float, nargs="*", default=[], help="for each block")
    parser.add_argument("--attention", default="sdpa")
    for name, default in {"width": 64, "inner": 176, "rows": 2, "microbatches": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--shards", type=int, default=1, help="FSDP's ranks")
    parser.add_argument("--timed-steps", type=int, default=0, help="else it measures memory")
    for name in ("checkpoint", "compile", "return-outputs"):
        parser.add_argument(f"--{name}", action="store_true")
    return parser.parse_args()


def main() -> None:
    args = read_arguments()
    if not args.timed_steps:
        count_every_allocation()
    torch.set_num_threads(1)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ.get("RENDEZVOUS"), rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks // args.shards, args.shards), mesh_dim_names=("pp", "dp"))
    lm = model_of(args)
    cuts, words = [schedule_of(args, lm, blocks, mesh) for blocks in args.blocks], lm.vocab_size
    del lm
    weights = (p for _, stages in cuts for stage in stages for p in stage.submod.parameters())
    optimizer = torch.optim.AdamW(dict.fromkeys(weights).keys(), 1e-4)

    def step(schedule: Any, stages: list[PipelineStage], length: int) -> float:
        tokens, targets = torch.randint(words, (2, args.microbatches * args.rows, length))
        inputs = [tokens] if any(stage.is_first for stage in stages) else []
        dist.barrier()
        began = time.perf_counter()
        schedule.step(*inputs, target=targets, return_outputs=args.return_outputs)
        dist.barrier()  # As gradient clipping would be.
        assert all(w.grad is not None for s in stages for w in s.submod.parameters())
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - began

    found: list[Any] = []
    for length in args.lengths:
        steps = [partial(step, schedule, stages, length) for schedule, stages in cuts]
        rounds = [[each() for each in steps] for _ in range(1 + args.timed_steps)]
        found.append(rounds[1:] or peak_bytes(steps[0]))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
