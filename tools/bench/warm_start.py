"""A warm start against a fake-tensor forward, for 20 layers of a 70B Llama on the meta device."""

from __future__ import annotations

import json
import tempfile
import time
from functools import partial
from typing import Any

import preshape
import torch
import torch.distributed as dist
from preshape._live.arguments import Arguments
from preshape._patches import Patches
from preshape._runtime import adapters
from preshape._runtime.planner import Planner
from preshape._runtime.recorder import Recorder
from ranks import on_ranks, ratios, spread
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.pipelining import PipelineStage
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

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).last_hidden_state


def start(folder: str) -> dict[str, Any]:
    """Times all that comes between the first call of `step` and knowing the boundary."""
    with torch.device("meta"):
        modules, ids = [Layers(), nn.Identity()], torch.zeros(1, 4096, dtype=torch.long)
    stages = [PipelineStage(item, i, 2, torch.device("meta")) for i, item in enumerate(modules)]
    adapter = adapters.choose()
    assert adapter is not None and dist.get_world_size() == 1
    preshape.enable()
    began = time.perf_counter()
    recorder = Recorder("", stages)
    recorder.begin_step(True, Patches())
    planner = Planner(stages, adapter, recorder, {"PRESHAPE_CACHE_DIR": folder}, None, True)
    given = {0: [Arguments((ids,), {})], 1: [Arguments((), {})]}
    step = {"training": True, "microbatches": 1, "shared": False, "primes": False}
    cache = planner.agree(given, step)["cache"]
    shape = json.loads(planner.boundary(0)[0])[0]["shape"]
    seconds = time.perf_counter() - began
    assert shape == [1, 4096, 8192]
    return {"cache": cache, "seconds": seconds}


def fake_forward() -> float:
    with torch.device("meta"):
        module, ids = Layers(), torch.zeros(1, 4096, dtype=torch.long)
    began = time.perf_counter()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        module(mode.from_tensor(ids))
    return time.perf_counter() - began


def pair(folder: str) -> tuple[dict[str, Any], float]:
    return start(folder), fake_forward()


def main() -> None:
    warm, fake = [], []
    with tempfile.TemporaryDirectory() as folder:
        (cold,) = on_ranks(1, partial(start, folder))
        for _ in range(9):
            # A forked process would pay for copying each page that it touches; a trainer does not.
            ((result, seconds),) = on_ranks(1, partial(pair, folder), "spawn")
            assert (cold["cache"], result["cache"]) == ("miss", "hit")
            warm.append(1e3 * result["seconds"])
            fake.append(1e3 * seconds)
    print(f"cold start {1e3 * cold['seconds']:.0f} ms; warm start {spread(warm)} ms")
    print(f"fake-tensor forward {spread(fake)} ms; fake / warm {ratios(fake, warm)}")


if __name__ == "__main__":
    main()
