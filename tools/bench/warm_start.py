"""A warm start against a fake-tensor forward, for 20 layers of a 70B Llama on the meta device.

One rank holds both stages. Meta tensors cannot travel, so an empty one takes the output's place.
"""

from __future__ import annotations

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import preshape
import torch
from ranks import on_ranks, ratios, spread
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS
from transformers import LlamaConfig, LlamaModel


class Layers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = LlamaConfig(
            vocab_size=128256,
            hidden_size=8192,
            intermediate_size=28672,
            num_hidden_layers=20,
            num_attention_heads=64,
            num_key_value_heads=8,
        )
        self.model = LlamaModel(config).bfloat16()
        self.called_at: float | None = None

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        self.called_at = self.called_at or time.perf_counter()
        hidden = self.model.embed_tokens(ids)
        rotary = self.model.rotary_emb(hidden, torch.arange(ids.shape[1], device=ids.device)[None])
        for layer in self.model.layers:
            hidden = layer(hidden, position_embeddings=rotary)
        return torch.empty_like(hidden, device="cpu", requires_grad=True)


def start(cache: str, expected: str) -> float:
    """The time from the first call of `step` to the first microbatch's forward."""
    with torch.device("meta"):
        layers, ids = Layers(), torch.zeros(2, 4096, dtype=torch.long)
    with tempfile.TemporaryDirectory() as report:
        preshape.enable(cache_dir=cache, report=report, prime=0, strict=True)
        stages = [
            PipelineStage(layers, 0, 2, torch.device("meta")),
            PipelineStage(nn.Identity(), 1, 2, torch.device("cpu")),
        ]
        schedule = ScheduleLoopedBFS(stages, 2, loss_fn=lambda output, _: output.sum())
        began = time.perf_counter()
        schedule.step(ids, target=ids)
        found = json.loads(Path(report, "rank0.jsonl").read_text())["cache"]
    if found != expected or layers.called_at is None:
        raise SystemExit(f"expected a cache {expected}, but it was a {found}")
    return layers.called_at - began


def fake_forward() -> float:
    with torch.device("meta"):
        module, ids = Layers(), torch.zeros(1, 4096, dtype=torch.long)
    began = time.perf_counter()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        module(mode.from_tensor(ids))
    return time.perf_counter() - began


def pair(cache: str) -> tuple[float, float]:
    return start(cache, "hit"), fake_forward()


def main() -> None:
    warm, fake = [], []
    with tempfile.TemporaryDirectory() as cache:
        (cold,) = on_ranks(1, partial(start, cache, "miss"), "spawn")
        for _ in range(7):
            # A forked process would pay for copying each page that it touches; a trainer does not.
            ((ours, theirs),) = on_ranks(1, partial(pair, cache), "spawn")
            warm.append(1e3 * ours)
            fake.append(1e3 * theirs)
    print(f"cold start {1e3 * cold:.0f} ms; warm start {spread(warm)} ms")
    print(f"fake-tensor forward {spread(fake)} ms; fake / warm {ratios(fake, warm)}")


if __name__ == "__main__":
    main()
