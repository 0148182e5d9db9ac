"""A transformers Llama, split by NeMo Automodel's AutoPipeline, on Gloo. Prints one line of JSON.

With "formula", it calls update_seq_len as NeMo's recipes do, which supplies shapes by hand.
With "images", NeMo stages an image for each sample, and the first stage takes them in order, as
NeMo's vision models do. With "compiled images", that stage has a compiled block, so it is primed.
"""

import json
import sys

import torch
import torch.distributed as dist
from nemo_automodel.components.datasets.vlm import pp_media
from nemo_automodel.components.distributed.pipelining import AutoPipeline
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("gloo")
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=96, num_hidden_layers=4, num_attention_heads=4
)
config.use_cache = False
pipeline = AutoPipeline(
    world_mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp")),
    pp_microbatch_size=2,
    pp_batch_size=8,
    device=torch.device("cpu"),
).build(
    LlamaForCausalLM(config),
    loss_fn=lambda logits, ids: torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), ids.flatten()
    ),
)
optimizer = torch.optim.SGD([p for part in pipeline.parts for p in part.parameters()], 0.1)
part = pipeline.parts[0]


def add_images(_embedding, _tokens, hidden):
    part._vlm_chunk_idx += 1
    return hidden + part._vlm_pixel_values_chunks[part._vlm_chunk_idx - 1]


if "images" in sys.argv[1] and pipeline.info.has_first_stage:
    part.model.embed_tokens.register_forward_hook(add_images)
    if "compiled" in sys.argv[1]:
        part.model.layers["0"].mlp.compile(backend="aot_eager")

history = []
for length in json.loads(sys.argv[2]):
    tokens, losses = torch.randint(256, (8, length + 1)), []
    if sys.argv[1] == "formula":
        pipeline.update_seq_len(length)
    batch = {"pixel_values": torch.randn(8, 1, 64)} if "images" in sys.argv[1] else {}
    pp_media.prepare_vlm_media_for_pp(batch, batch_size=8, n_microbatches=4)
    with pp_media.stage_vlm_media_for_pp(pipeline, pipeline.parts, batch):
        pipeline.step(tokens[:, :-1].contiguous(), target=tokens[:, 1:], losses=losses)
    optimizer.step()
    optimizer.zero_grad()
    history += [item.item() for item in losses]
if pipeline.info.has_last_stage:
    print(json.dumps(history))
dist.barrier()
dist.destroy_process_group()
