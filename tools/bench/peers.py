"""Changing lengths on tiny stages: preshape beside DeepSpeed and Megatron-core, all on Gloo.

Each is also run at one length with its own feature off, so the ratio is the price of that feature.
Needs `pip install deepspeed megatron-core`.
"""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from ranks import on_ranks, ratios, spread
from steady import TINY, WIDTH, Stage, cpu, loss_of, measure

LENGTHS = (20, 44, 32, 27, 37)
STEPS = 100


def timed(step: Callable[[torch.Tensor], Any], changing: bool) -> tuple[float, float]:
    lengths = itertools.cycle(LENGTHS if changing else TINY.lengths)
    batches = [torch.randn(2, next(lengths), WIDTH) for _ in range(STEPS)]
    for batch in batches[:5]:
        step(batch)
    dist.barrier()
    began, used = time.perf_counter(), time.process_time()
    for batch in batches:
        step(batch)
    dist.barrier()
    return (time.perf_counter() - began) / STEPS, (time.process_time() - used) / STEPS


def pytorch(changing: bool) -> tuple[float, float]:
    job = replace(TINY, steps=STEPS, lengths=LENGTHS if changing else TINY.lengths)
    with tempfile.TemporaryDirectory() as cache:
        return measure(job, cache if changing else None)


def deepspeed(changing: bool) -> tuple[float, float]:
    rank = str(dist.get_rank())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    import deepspeed as library

    library.comm.torch.build_shm_op = lambda: None
    library.init_distributed("gloo")
    layers = [Stage(TINY, index, 2) for index in range(2)]
    module = library.PipelineModule(
        layers, 2, loss_fn=loss_of, partition_method="uniform", dynamic_shape=changing
    )
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": TINY.microbatches,
    }
    optimizer = torch.optim.SGD(module.parameters(), 0.0)
    engine = library.initialize(model=module, optimizer=optimizer, config=settings)[0]
    return timed(lambda batch: engine.train_batch(itertools.repeat((batch, batch))), changing)


def megatron(changing: bool) -> tuple[float, float]:
    # Its import names a function that PyTorch has removed.
    torch.jit.script = lambda function: function
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    # It names the GPU wherever it makes a tensor.
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda: None
    zeros = torch.zeros
    torch.zeros = lambda *args, **options: zeros(*args, **options | {"device": "cpu"})
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
    module, received = Stage(TINY, dist.get_rank(), 2), [None]
    module.config = TransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        num_attention_heads=1,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        variable_seq_lengths=changing,
        moe_token_dispatcher_type="alltoall",
    )
    module.model_type = ModelType.encoder_or_decoder
    module.set_input_tensor = lambda tensors: received.__setitem__(0, tensors[0])

    def forward(source: Iterator[torch.Tensor], model: Any) -> Any:
        output = model(next(source) if received[0] is None else received[0])
        return output, lambda last: (loss_of(last, last), {})

    def step(batch: torch.Tensor) -> None:
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=itertools.repeat(batch.transpose(0, 1).contiguous()),
            model=module,
            num_microbatches=TINY.microbatches,
            seq_length=batch.shape[1],
            micro_batch_size=2,
        )

    return timed(step, changing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    print(f"CPU ms for a step on a rank; median (range) of {runs} runs")
    trainers = {"PyTorch, preshape": pytorch, "DeepSpeed": deepspeed, "Megatron-core": megatron}
    found: dict[tuple[str, bool], list[float]] = {}
    for run, name in itertools.product(range(runs), trainers):
        for changing in (run % 2 == 0, run % 2 == 1):
            results = on_ranks(2, partial(trainers[name], changing))
            found.setdefault((name, changing), []).append(1e3 * cpu(results))
    for name in trainers:
        one, many = found[name, False], found[name, True]
        print(f"{name:18} one length {spread(one)}  changing {spread(many)}  {ratios(many, one)}")


if __name__ == "__main__":
    main()
