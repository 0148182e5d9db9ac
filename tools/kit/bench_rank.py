"""One process of `run.py --bench`: a rank of the pipeline, or the comparison of kernels.

The trainer knows nothing of preshape. Each process writes its figures to a file as JSON.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import LlamaConfig, LlamaModel

STAGES, MICROBATCHES, STEADY_STEPS, REPEATS = 4, 4, 5, 10
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE, BACKEND = (torch.bfloat16, "inductor") if ON_GPU else (torch.float32, "aot_eager")
# On a GPU the model has 1.1 billion parameters.
LAYERS, WIDTH, INNER, VOCABULARY, LENGTH = (
    (16, 2048, 8192, 32000, 1024) if ON_GPU else (4, 64, 128, 256, 32)
)


class Part(nn.Module):
    """One of `count` parts of a Llama, with random weights."""

    def __init__(self, index: int, count: int, layers: int) -> None:
        super().__init__()
        config = LlamaConfig(
            num_hidden_layers=layers,
            hidden_size=WIDTH,
            intermediate_size=INNER,
            vocab_size=VOCABULARY,
            num_attention_heads=WIDTH // 64 if ON_GPU else 4,
            num_key_value_heads=8 if ON_GPU else 2,
        )
        torch.manual_seed(index)
        with DEVICE:
            self.model = LlamaModel(config)
            is_last = index == count - 1
            self.head = nn.Linear(WIDTH, VOCABULARY, bias=False) if is_last else nn.Identity()
        if index > 0:
            self.model.embed_tokens = None
        if not is_last:
            self.model.norm = nn.Identity()
        self.to(DTYPE)

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        name = "inputs_embeds" if self.model.embed_tokens is None else "input_ids"
        return self.head(self.model(**{name: value}, use_cache=False).last_hidden_state)


def wait_for_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def timed(work: Callable[[], Any]) -> float:
    wait_for_device()
    began = time.perf_counter()
    work()
    wait_for_device()
    return time.perf_counter() - began


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def peak_bytes() -> int:
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def train(compiled: bool) -> dict[str, Any]:
    os.environ["NCCL_HOSTID"] = os.environ["RANK"]  # NCCL then lets the ranks share a GPU.
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    rank, on_host = dist.get_rank(), dist.new_group(backend="gloo")
    part = Part(rank, STAGES, LAYERS // STAGES)
    for layer in part.model.layers if compiled else ():
        layer.compile(backend=BACKEND)
    schedule = Schedule1F1B(PipelineStage(part, rank, STAGES, DEVICE), MICROBATCHES, token_loss)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (MICROBATCHES, LENGTH), generator=generator).to(DEVICE)
    losses: list[torch.Tensor] = []
    seconds, host_seconds = [], []

    def step() -> None:
        began = time.thread_time()
        schedule.step(*[tokens][rank:], target=tokens, losses=losses)
        host_seconds.append(time.thread_time() - began)

    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()  # The weights were first made in float32.
    for _ in range(1 + STEADY_STEPS):
        wait_for_device()
        dist.barrier(on_host)
        seconds.append(timed(step))
        part.zero_grad()
    dist.barrier(on_host)
    dist.destroy_process_group()
    return {
        "first": seconds[0],
        "steady": statistics.median(seconds[1:]),
        "host": statistics.median(host_seconds[1:]),
        "peak": peak_bytes(),
        "loss": sum(loss.item() for loss in losses),
    }


def compare_kernels() -> dict[str, Any]:
    """For one layer's forward and backward: a steady call, and the first call at a new length."""
    model = Part(1, STAGES, 1).model
    layer, figures = model.layers[0], {}

    def call_at(function: Any, length: int, dynamic: bool) -> Callable[[], None]:
        hidden = torch.randn(1, length, WIDTH, device=DEVICE, dtype=DTYPE, requires_grad=True)
        rotation = model.rotary_emb(hidden, torch.arange(length, device=DEVICE)[None])
        for tensor in (hidden, *rotation) if dynamic else ():
            torch._dynamo.mark_dynamic(tensor, 1)
        return partial(forward_and_backward, function, hidden, rotation)

    def forward_and_backward(function: Any, hidden: torch.Tensor, rotation: Any) -> None:
        output = function(hidden, position_embeddings=rotation)
        (output[0] if isinstance(output, tuple) else output).sum().backward()

    # Each kind meets a length of its own, since libraries keep their plans for each shape.
    for number, kind in enumerate(("eager", "static", "dynamic"), 1):
        torch.compiler.reset()
        dynamic = kind == "dynamic"
        compiled = torch.compile(layer, backend=BACKEND, dynamic=None if dynamic else False)
        function = layer if kind == "eager" else compiled
        call = call_at(function, LENGTH, dynamic)
        steady = [timed(call) for _ in range(2 + REPEATS)][2:]
        new = timed(call_at(function, LENGTH - number * LENGTH // 16, dynamic))
        figures[kind] = {"steady": statistics.median(steady), "new": new}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["eager", "compiled", "kernels"])
    parser.add_argument("figures", type=Path)
    args = parser.parse_args()
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    figures = compare_kernels() if args.work == "kernels" else train(args.work == "compiled")
    args.figures.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
