"""Trains Megatron's real GPTModel, with its own DDP and optimizer, on one rank of a test."""

import hashlib
import json
import os
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import preshape
import torch
import torch.distributed as dist
from preshape._core import recorder
from preshape._patches import Patches

from tests.megatron_core import shims

VOCABULARY, BATCH = 32, 2


@dataclass(frozen=True)
class Job:
    chunks: int = 1
    microbatches: int = 4
    # For each step, whether it trains.
    steps: tuple[bool, ...] = (True, True, True, False, False)
    # Fields of Megatron's TransformerConfig and DistributedDataParallelConfig.
    config: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)


OVERLAP = {"overlap_p2p_comm": True, "batch_p2p_comm": False, "deallocate_pipeline_outputs": True}
EXPERTS = {
    "num_moe_experts": 2,
    "moe_router_topk": 2,
    "moe_aux_loss_coeff": 0.01,
    "moe_z_loss_coeff": 0.01,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "add_bias_linear": False,
}


def set_up(stages, tensor=1, context=1, experts=1):
    from megatron.core import parallel_state

    if dist.get_backend() == "nccl":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    else:
        shims.install(dist.get_backend().replace("gloo", "cpu"))
    # Megatron compiles its activation functions, which would take most of a test's time.
    torch.compiler.set_stance("force_eager")
    parallel_state.initialize_model_parallel(
        tensor,
        stages,
        context_parallel_size=context,
        expert_model_parallel_size=experts,
        create_gloo_process_groups=False,
    )


def configure(job):
    from megatron.core import parallel_state as state
    from megatron.core.transformer import TransformerConfig

    stages, chunks = state.get_pipeline_model_parallel_world_size(), job.chunks
    state.set_virtual_pipeline_model_parallel_world_size(chunks if chunks > 1 else None)
    fields = {
        "num_layers": stages * chunks,
        "hidden_size": 8,
        "num_attention_heads": 2,
        "pipeline_model_parallel_size": stages,
        "virtual_pipeline_model_parallel_size": chunks if chunks > 1 else None,
        "tensor_model_parallel_size": state.get_tensor_model_parallel_world_size(),
        "expert_model_parallel_size": state.get_expert_model_parallel_world_size(),
        "pipeline_dtype": torch.float32,
        "use_cpu_initialization": True,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
    }
    return TransformerConfig(**fields | job.config)


def schedule_of(chunks):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    return get_forward_backward_func(2, chunks if chunks > 1 else None)


def build(job):
    from megatron.core import parallel_state as state
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    config, models = configure(job), []
    model_parallel_cuda_manual_seed(1)
    torch.manual_seed(1)
    for chunk in range(job.chunks):
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(config.num_moe_experts),
            VOCABULARY,
            64,
            pre_process=chunk == 0 and state.get_pipeline_model_parallel_rank() == 0,
            post_process=chunk == job.chunks - 1 and state.is_pipeline_last_stage(),
            vp_stage=chunk if job.chunks > 1 else None,
        ).cuda()
        # Only TransformerEngine's layers have this flag, which their first forward clears.
        model.is_first_microbatch = True
        model.register_forward_hook(_use_flag)
        ddp = DistributedDataParallelConfig(**job.ddp)
        models.append(DistributedDataParallel(config, ddp, model))
    config.finalize_model_grads_func = finalize_model_grads
    if job.ddp.get("overlap_grad_reduce"):
        config.no_sync_func = [m.no_sync for m in models] if job.chunks > 1 else models[0].no_sync
    settings = OptimizerConfig(lr=0.01, clip_grad=0.0)
    return models, get_megatron_optimizer(settings, models, use_gloo_process_groups=False)


def _use_flag(model, _args, output):
    scale, model.is_first_microbatch = 1 + model.is_first_microbatch, False
    return output * scale


def batches(job, replica):
    generator = torch.Generator().manual_seed(replica)
    while True:
        length = 2 * int(torch.randint(2, 12, (), generator=generator))
        length = length if job.config.get("variable_seq_lengths", True) else 8
        tokens = torch.randint(VOCABULARY, (BATCH, length + 1), generator=generator)
        yield {"tokens": tokens[:, :-1].cuda(), "labels": tokens[:, 1:].cuda()}


class Repeating:
    """Makes the first stage's output longer by a factor that no cache key shows."""

    factor = 1


def forward_step(calls, iterator, model):
    batch = next(iterator)
    # Trainers do take their batches apart.
    tokens, labels = batch.pop("tokens"), batch.pop("labels")
    calls["forwards"] += 1
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    length = labels.shape[1]
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=tokens.device).triu(1)

    def loss(output):
        calls["losses"] += 1
        return output.mean(), {"loss": output.mean().item()}

    with Patches() as patches:
        if Repeating.factor > 1:
            _lengthen(model.module, Repeating.factor, patches)
        return model(tokens, positions, mask, labels=labels), loss


def _lengthen(model, factor, patches):
    forward = model.forward

    def longer(tokens, positions, _mask, labels):
        tokens, positions, labels = (t.repeat(1, factor) for t in (tokens, positions, labels))
        return forward(tokens, positions, None, labels=labels)

    patches.set(model, "forward", longer)


def router_statistics():
    from megatron.core.transformer.moe import moe_utils

    tracker = moe_utils.get_moe_layer_wise_logging_tracker()
    found = {name: entry["values"].tolist() for name, entry in tracker.items()}
    moe_utils.clear_aux_losses_tracker()
    return found


@contextmanager
def counting_transfers(calls):
    def counted(method):
        def count(group, tensors, *rest):
            calls["shapes" if tensors[0].dtype == torch.int64 else "tensors"] += 1
            return method(group, tensors, *rest)

        return count

    with Patches() as patches:
        for name in ("send", "recv"):
            patches.set(dist.ProcessGroup, name, counted(getattr(dist.ProcessGroup, name)))
        yield


@dataclass
class Run:
    # What must equal stock Megatron's, bit for bit.
    results: object
    calls: Counter
    report: list

    def total(self, name, step=None):
        records = self.report if step is None else [self.report[step]]
        return sum(each[name] for record in records for each in record["boundaries"])


def observed(work, **options):
    """Runs `work(calls)` as a new job would. preshape is on if there are options."""
    calls = Counter()
    with tempfile.TemporaryDirectory() as folder, counting_transfers(calls):
        preshape.enable(report=folder, **options) if options else preshape.disable()
        results = work(calls)
        recorder.flush()
        lines = [line for path in Path(folder).iterdir() for line in path.read_text().splitlines()]
    return Run(results, calls, list(map(json.loads, lines)))


def cache(name):
    return f"{os.environ['PRESHAPE_CACHE_DIR']}/{name}"


def digest(tensors):
    return hashlib.sha256(b"".join(t.detach().cpu().numpy().tobytes() for t in tensors)).hexdigest()


def train(job, calls):
    from megatron.core import parallel_state as state
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    (models, optimizer), losses = build(job), []
    data = [batches(job, state.get_data_parallel_rank()) for _ in models]
    for training in job.steps:
        for model in models:
            model.train(training)
            model.zero_grad_buffer()
        optimizer.zero_grad()
        with torch.set_grad_enabled(training):
            losses += schedule_of(job.chunks)(
                forward_step_func=partial(forward_step, calls),
                data_iterator=data if job.chunks > 1 else data[0],
                model=models,
                num_microbatches=job.microbatches,
                seq_length=8,
                micro_batch_size=BATCH,
                forward_only=not training,
            )
        if training:
            optimizer.step()
    modules = [model.module for model in models]
    return {
        "losses": losses,
        "weights": digest(t for each in modules for t in (*each.parameters(), *each.buffers())),
        "random": digest([torch.get_rng_state(), *get_cuda_rng_tracker().get_states().values()]),
        "routers": router_statistics(),
        "next batch": digest(next(each)["tokens"] for each in data),
        "loss calls": calls["losses"],
    }
