"""torchtitan's debug Llama, built by its own pipeline_llm, on Gloo. Prints one line of JSON.

TITAN_DEPTH sets the number of pipeline ranks, and TITAN_TENSOR that of tensor-parallel ranks.
TITAN_COMPILE compiles each block. With TITAN_FLEX, a trace meets torchtitan's own FlexAttention.
"""

import json
import os
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.distributed import parallelism_context
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.models.common.attention.attention import FlexInnerAttention, InnerAttention
from torchtitan.models.llama3 import build_model_config


class CpuAttention(InnerAttention):
    """torchtitan's own kernels have no backward pass on a CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q, k, v, *, attention_metadata, **options):
        heads = (tensor.transpose(0, 1) for tensor in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads, is_causal=True, **options).transpose(0, 1)


def flex_only_in_a_trace(self, q_THK, k_THK, v_THV, **options):
    attend = flex_forward if is_fake(q_THK) else CpuAttention.forward
    return attend(self, q_THK, k_THK, v_THV, **options)


def attention_metadata(length):
    if "TITAN_FLEX" not in os.environ:
        return {}
    with torch.compiler.set_stance("force_eager"):
        mask = FlexInnerAttention.Config().build_attention_metadata(torch.arange(length))
    return {FlexInnerAttention: mask}


flex_forward, FlexInnerAttention.forward = FlexInnerAttention.forward, flex_only_in_a_trace
dist.init_process_group("gloo")
torch.manual_seed(0)
parallelism_context.device_type = "cpu"
depth = int(os.environ.get("TITAN_DEPTH", 2))
tensor = int(os.environ.get("TITAN_TENSOR", 1))
shards = dist.get_world_size() // (depth * tensor)
parallelism = ParallelismConfig(
    pipeline_parallel_degree=depth,
    data_parallel_shard_degree=shards,
    tensor_parallel_degree=tensor,
    enable_sequence_parallel=False,
    pipeline_parallel_schedule=sys.argv[1],
    num_pp_microbatches=4,
)
context = parallelism_context.ParallelismContext(
    dp_replicate=1, dp_shard=shards, cp=1, tp=tensor, pp=depth, ep=1,
    world_size=dist.get_world_size(), enable_sequence_parallel=False,
)  # fmt: skip
config = build_model_config("debugmodel", parallelism=parallelism, seq_len=64, attn_backend="flex")
for layer in () if "TITAN_FLEX" in os.environ else config.layers:
    layer.attention.inner_attention = CpuAttention.Config()
with torch.device("meta"):
    model = config.build()
loss = ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=2048)).build()
schedule, parts, first, last = pipeline_llm(
    model,
    parallelism_context=context,
    training=TrainingConfig(mixed_precision_param="float32"),  # bfloat16 uses a CUDA-only matmul
    parallelism=parallelism,
    local_compile_regions=[],
    activation_remat=None,
    dump_folder="",
    device=torch.device("cpu"),
    model_config=config,
    loss_fn=loss,
)
with context.activate_spmd(), torch.no_grad():
    for part in parts:
        part.to_empty(device="cpu").init_weights(buffer_device=None)
for module in (module for part in parts for module in part.modules()):
    if isinstance(module, FSDPModule):
        module.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM
for part in parts if "TITAN_COMPILE" in os.environ else ():
    for block in part.layers.values():
        block.compile()
if last:
    loss.set_lm_head(parts[-1].lm_head)
    parts[-1]._skip_lm_head = True
optimizer = torch.optim.SGD([p for part in parts for p in part.parameters()], 1e-3)

history = []
for step, length in enumerate(json.loads(sys.argv[2])):
    tokens = torch.randint(2048, (4, length + 1), generator=torch.Generator().manual_seed(step))
    losses = []
    shared = {"positions": torch.arange(length), "attention_metadata": attention_metadata(length)}
    with context.activate_spmd():
        schedule.step(
            arg_mbs=[(row[:-1],) for row in tokens] if first else None,
            kwarg_mbs=[shared] * 4,
            target_mbs=[row[1:] for row in tokens] if last else None,
            losses=losses,
            return_outputs=False,
        )
    optimizer.step()
    optimizer.zero_grad()
    history += [item.item() for item in losses]
if "TITAN_COMPILE" in os.environ:
    counts = torch._dynamo.utils.counters["inductor"]
    with open(f"{os.environ['PRESHAPE_REPORT']}/cache{dist.get_rank()}.json", "w") as file:
        json.dump([counts[f"fxgraph_cache_{name}"] for name in ("hit", "miss", "bypass")], file)
if dist.get_rank() == dist.get_world_size() - 1:
    print(json.dumps(history))
dist.barrier()
dist.destroy_process_group()
