"""Trains a small Megatron-core GPT on random batches of changing length. It never names preshape.

PRESHAPE=1 torchrun --nproc-per-node 4 examples/megatron_gpt.py --chunks 2
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

VOCABULARY, MAX_LENGTH, BATCH = 128, 64, 2


def build(stages: int, chunks: int) -> list[Any]:
    """This rank's model chunks."""
    virtual = chunks if chunks > 1 else None
    parallel_state.initialize_model_parallel(1, stages, virtual)
    model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=stages * chunks,
        hidden_size=32,
        num_attention_heads=4,
        pipeline_model_parallel_size=stages,
        virtual_pipeline_model_parallel_size=virtual,
        overlap_p2p_comm=chunks > 1,
        batch_p2p_comm=chunks == 1,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        # As in Megatron-LM. Inductor compiles these.
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        finalize_model_grads_func=finalize_model_grads,
    )
    models = []
    for index in range(dist.get_rank(), stages * chunks, stages):
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(),
            VOCABULARY,
            MAX_LENGTH,
            pre_process=index == 0,
            post_process=index == stages * chunks - 1,
            vp_stage=virtual and index // stages,
        )
        wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model.cuda())
        models.append(wrapped)
    return models


def batches() -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    while True:
        length = int(torch.randint(8, MAX_LENGTH, (), generator=generator))
        yield torch.randint(VOCABULARY, (BATCH, length), generator=generator)


def forward_step(data: Iterator[torch.Tensor], model: Any) -> Any:
    rows = next(data).cuda()
    tokens, labels = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
    length = tokens.shape[1]
    positions = torch.arange(length, device=rows.device).expand_as(tokens)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=rows.device).triu(1)
    output = model(tokens, positions, mask, labels=labels)
    return output, lambda losses: (losses.mean(), losses.detach().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=1, help="stages on each rank")
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    models = build(dist.get_world_size(), args.chunks)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, clip_grad=0.0), models)
    data = [batches() for _ in models]
    for step in range(1, args.steps + 1):
        for model in models:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=models,
            num_microbatches=args.microbatches,
            seq_length=MAX_LENGTH,
            micro_batch_size=BATCH,
        )
        optimizer.step()
        if losses:
            print(f"step {step}: loss {torch.stack(losses).mean().item()!r}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
