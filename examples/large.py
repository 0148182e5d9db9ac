"""Fine-tunes a pretrained Llama-like model that no rank ever holds whole.

It is exported once on the meta device. Each rank builds its two stages from the archive, shards,
checkpoints and compiles their blocks, and loads its part of their weights. Run it again to resume.

torchrun --nproc-per-node 4 examples/large.py --folder run --replicas 2
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import preshape
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

IGNORED = -100
DOCS = Path(__file__).parent.parent / "docs"
# Optimizer settings are saved by parameter, since each stage has other parameters.
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def export(skeleton: Any, archive: Path) -> None:
    """In training mode, so that the graph has all that both modes need."""
    names, sizes = ("input_ids", "attention_mask"), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    inputs = {name: torch.ones(2, 8, dtype=torch.long, device="meta") for name in names}
    program = torch.export.export(
        skeleton.train(),
        (),
        inputs | {"use_cache": False},
        dynamic_shapes=dict.fromkeys(names, sizes) | {"use_cache": None},
    )
    archive.parent.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, archive)


def build_stage(
    args: argparse.Namespace, module: Any, skeleton: Any, mesh: DeviceMesh, device: torch.device
) -> nn.Module:
    layers = module.model.layers
    for name, block in list(layers.named_children()):
        block = checkpoint_wrapper(block)
        block.compile(backend=args.backend)
        layers.register_module(name, fully_shard(block, mesh=mesh))
    fully_shard(module, mesh=mesh).to_empty(device=device)
    preshape.load_weights(module, args.model)
    # No checkpoint holds the rotary table, so it comes from a real copy of its small module.
    rotary = type(skeleton.model.rotary_emb)(skeleton.config)
    for name, buffer in module.model.rotary_emb.named_buffers():
        buffer.copy_(rotary.get_buffer(name))
    return module


def batch(args: argparse.Namespace, tokenizer: Any, number: int) -> dict[str, torch.Tensor]:
    """One paragraph a row, padded on the left to the longest of them."""
    texts = [path.read_text(encoding="utf-8-sig") for path in args.text]
    paragraphs = [item for text in texts for item in text.split("\n\n") if len(item) > 40]
    if not paragraphs:
        raise SystemExit("the text has no paragraph of more than 40 characters")
    count = args.microbatches * args.microbatch_size
    rows = [paragraphs[(number * count + row) % len(paragraphs)] for row in range(count)]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"truncation": True, "max_length": args.max_length, "padding_side": "left"}
    tokens = tokenizer(rows, padding=True, return_tensors="pt", **options)
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


def targets_of(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    return inputs["input_ids"][:, 1:].masked_fill(inputs["attention_mask"][:, :-1] == 0, IGNORED)


def next_token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), targets.flatten(), ignore_index=IGNORED
    )


class Stages:
    """This rank's stages and their optimizers, as one item of a checkpoint."""

    def __init__(self, modules: list[nn.Module], lr: float) -> None:
        self.modules = modules
        self.optimizers = [torch.optim.AdamW(module.parameters(), lr) for module in modules]

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for module, optimizer in zip(self.modules, self.optimizers, strict=True):
            weights, moments = get_state_dict(module, optimizer, options=FLAT)
            state |= weights | moments
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for module, optimizer in zip(self.modules, self.optimizers, strict=True):
            weights = {name: state[name] for name in module.state_dict()}
            set_state_dict(
                module, optimizer, model_state_dict=weights, optim_state_dict=state, options=FLAT
            )


def train(args: argparse.Namespace, device: torch.device) -> None:
    mesh = init_device_mesh(device.type, (dist.get_world_size() // args.replicas, args.replicas))
    pipeline, replicas = mesh.get_group(0), mesh.get_group(1)
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(args.model)
        skeleton = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    archive, checkpoint = args.folder / "model.pt2", args.folder / "checkpoint"
    resumes = (checkpoint / ".metadata").exists()
    if dist.get_rank() == 0 and not resumes:
        export(skeleton, archive)
    dist.barrier()

    count, depth = 2 * pipeline.size(), config.num_hidden_layers
    split = [f"model.layers.{index * depth // count}" for index in range(1, count)]
    plan = preshape.plan(archive, split=split)
    shards = DeviceMesh.from_group(replicas, device.type)
    stages = []
    for index in range(pipeline.rank(), count, pipeline.size()):
        module = preshape.stage_module(archive, plan, index)
        module = build_stage(args, module, skeleton, shards, device)
        stages.append(PipelineStage(module, index, count, device, group=pipeline))
    schedule = ScheduleInterleaved1F1B(stages, args.microbatches, loss_fn=next_token_loss)
    own = Stages([stage.submod for stage in stages], args.lr)
    state: dict[str, Any] = {"stages": own, "preshape": preshape.attach(schedule, plan), "step": 0}
    if resumes:
        dcp.load(state, checkpoint_id=checkpoint)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    for step in range(state["step"], state["step"] + args.steps):
        inputs = batch(args, tokenizer, step * args.replicas + replicas.rank())
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        losses: list[torch.Tensor] = []
        given = inputs if stages[0].is_first else {}
        schedule.step(**given, target=targets_of(inputs), losses=losses, return_outputs=False)
        for optimizer in own.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if losses:
            loss = torch.stack(losses).detach().mean() / args.replicas
            dist.all_reduce(loss, group=replicas)
            if replicas.rank() == 0:
                length = inputs["input_ids"].shape[1]
                print(f"step {step + 1}: loss {loss.item():.6f} at length {length}", flush=True)
    state["step"] += args.steps
    dcp.save(state, checkpoint_id=checkpoint)


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--folder", type=Path, required=True, help="for the archive and checkpoint")
    made.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
    made.add_argument("--replicas", type=int, default=1, help="ranks that share each stage")
    made.add_argument("--text", nargs="+", type=Path, default=sorted(DOCS.glob("*.md")))
    made.add_argument("--max-length", type=int, default=256)
    made.add_argument("--backend", default="inductor", help="of torch.compile")
    made.add_argument("--steps", type=int, default=3)
    made.add_argument("--microbatches", type=int, default=2)
    made.add_argument("--microbatch-size", type=int, default=2)
    made.add_argument("--lr", type=float, default=1e-4)
    return made


def main() -> None:
    args = parser().parse_args()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start it with torchrun")
    if args.replicas < 1 or int(os.environ["WORLD_SIZE"]) % args.replicas:
        raise SystemExit("--replicas must divide the number of ranks")
    if not Path(args.model).is_dir():
        args.model = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except preshape.Error as error:
        raise SystemExit(str(error)) from None
