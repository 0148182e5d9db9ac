"""Fine-tunes a pretrained language model that no rank ever holds whole.

Each rank has two stages, with sharded, checkpointed and compiled blocks. The result is saved in
FOLDER/model. Run it again to resume.

torchrun --nproc-per-node 4 examples/large.py --folder run --replicas 2 [--lora 8]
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
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import ScheduleInterleaved1F1B
from transformers import AutoTokenizer

IGNORED = -100
DOCS = Path(__file__).parent.parent / "docs"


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


def lora(rank: int) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")


def state_of(stages: list[Any], optimizers: list[Any], step: int) -> dict[str, Any]:
    """The trained tensors themselves, by their names in the model, so that loading fills them."""
    options = StateDictOptions(ignore_frozen_params=True, flatten_optimizer_state_dict=True)
    state = {"step": step}
    for stage, optimizer in zip(stages, optimizers, strict=True):
        weights, moments = get_state_dict(stage.submod, optimizer, options=options)
        state |= weights | moments
    return state


def train(args: argparse.Namespace, device: torch.device) -> None:
    def wrap_block(block: nn.Module) -> nn.Module:
        block = checkpoint_wrapper(block)
        block.compile(backend=args.backend)
        return block

    ranks = dist.get_world_size() // args.replicas
    mesh = init_device_mesh(device.type, (ranks, args.replicas), mesh_dim_names=("pp", "dp"))
    example = dict.fromkeys(["input_ids", "attention_mask"], torch.ones(2, 8, dtype=torch.long))
    model = preshape.from_pretrained(
        args.model,
        2 * ranks,
        mesh,
        inputs=example,
        dtype=torch.float32,
        peft_config=lora(args.lora) if args.lora else None,
        wrap_block=wrap_block,
    )
    schedule = ScheduleInterleaved1F1B(model.stages, args.microbatches, loss_fn=next_token_loss)
    preshape.attach(schedule, model.plan)
    optimizers = [torch.optim.AdamW(stage.submod.parameters(), args.lr) for stage in model.stages]
    checkpoint, first = args.folder / "checkpoint", 0
    if (checkpoint / ".metadata").exists():
        dcp.load(state := state_of(model.stages, optimizers, 0), checkpoint_id=checkpoint)
        first = state["step"]

    tokenizer, replica = AutoTokenizer.from_pretrained(args.model), mesh["dp"].get_local_rank()
    for step in range(first, first + args.steps):
        inputs = batch(args, tokenizer, step * args.replicas + replica)
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        losses: list[torch.Tensor] = []
        given = inputs if model.stages[0].is_first else {}
        schedule.step(**given, target=targets_of(inputs), losses=losses, return_outputs=False)
        norm = preshape.clip_grad_norm_(schedule, args.max_norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if losses:
            loss = torch.stack(losses).detach().mean() / args.replicas
            dist.all_reduce(loss, group=mesh["dp"].get_group())
            if replica == 0:
                length = inputs["input_ids"].shape[1]
                print(
                    f"step {step + 1}: loss {loss:.6f} at length {length}, norm {norm:.4f}",
                    flush=True,
                )
    dcp.save(state_of(model.stages, optimizers, first + args.steps), checkpoint_id=checkpoint)
    model.save_pretrained(args.folder / "model")
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(args.folder / "model")


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--folder", type=Path, required=True, help="for the checkpoint and the model")
    made.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
    made.add_argument("--replicas", type=int, default=1, help="ranks that share each stage")
    made.add_argument("--lora", type=int, metavar="RANK", help="train only LoRA adapters")
    made.add_argument("--text", nargs="+", type=Path, default=sorted(DOCS.glob("*.md")))
    made.add_argument("--max-length", type=int, default=256)
    made.add_argument("--backend", default="inductor", help="of torch.compile")
    made.add_argument("--steps", type=int, default=3)
    made.add_argument("--microbatches", type=int, default=2)
    made.add_argument("--microbatch-size", type=int, default=2)
    made.add_argument("--lr", type=float, default=1e-4)
    made.add_argument("--max-norm", type=float, default=1.0, help="of the gradient")
    return made


def main() -> None:
    args = parser().parse_args()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start it with torchrun")
    if args.replicas < 1 or int(os.environ["WORLD_SIZE"]) % args.replicas:
        raise SystemExit("--replicas must divide the number of ranks")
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
