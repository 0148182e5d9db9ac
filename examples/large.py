"""Fine-tunes a pretrained language model that no rank ever holds whole.

Each rank has two stages, with sharded, checkpointed and compiled blocks. The result is saved in
FOLDER/model. Run it again to resume.

torchrun --nproc-per-node 4 examples/large.py --folder run --replicas 2 [--lora 8]
"""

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
from torch.distributed.pipelining import ScheduleInterleaved1F1B
from transformers import AutoTokenizer

DOCS = Path(__file__).parent.parent / "docs"


def batch(args: argparse.Namespace, tokenizer: Any, number: int) -> dict[str, torch.Tensor]:
    """One paragraph a row, padded on the left to the longest. The loss ignores a target of -100."""
    text = "\n\n".join(path.read_text(encoding="utf-8-sig") for path in args.text)
    if not (paragraphs := [item for item in text.split("\n\n") if len(item) > 40]):
        raise SystemExit("the text has no paragraph of more than 40 characters")
    count = args.microbatches * args.microbatch_size
    rows = [paragraphs[(number * count + row) % len(paragraphs)] for row in range(count)]
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "left"
    tokens = tokenizer(rows, padding=True, truncation=True, max_length=args.max_length)
    ids, mask = torch.tensor(tokens.input_ids), torch.tensor(tokens.attention_mask)
    return dict(input_ids=ids, attention_mask=mask, target=ids[:, 1:].where(mask[:, :-1] > 0, -100))


def next_token_loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), target.flatten())


def lora(rank: int) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")


def train(args: argparse.Namespace, device: torch.device) -> None:
    def wrap_block(block: nn.Module) -> nn.Module:
        (block := checkpoint_wrapper(block)).compile(backend=args.backend)
        return block

    def state_at(step: int) -> dict[str, Any]:
        """The trained tensors themselves, by the model's names, so that loading fills them."""
        options = StateDictOptions(ignore_frozen_params=True, flatten_optimizer_state_dict=True)
        parts = [get_state_dict(*pair, options=options) for pair in optimizers.items()]
        return {"step": step} | {k: v for part in parts for half in part for k, v in half.items()}

    ranks = dist.get_world_size() // args.replicas
    mesh = dist.init_device_mesh(device.type, (ranks, args.replicas), mesh_dim_names=("pp", "dp"))
    example = dict.fromkeys(["input_ids", "attention_mask"], torch.ones(2, 8, dtype=torch.long))
    options = dict(dtype=torch.float32, peft_config=lora(args.lora) if args.lora else None)
    model = preshape.from_pretrained(
        args.model, 2 * ranks, mesh, inputs=example, wrap_block=wrap_block, **options
    )
    schedule = ScheduleInterleaved1F1B(model.stages, args.microbatches, loss_fn=next_token_loss)
    preshape.attach(schedule, model.plan)
    optimizers = {s.submod: torch.optim.AdamW(s.submod.parameters(), args.lr) for s in model.stages}
    checkpoint, state = args.folder / "checkpoint", {"step": 0}
    if (checkpoint / ".metadata").exists():
        dcp.load(state := state_at(0), checkpoint_id=checkpoint)

    tokenizer, replica = AutoTokenizer.from_pretrained(args.model), mesh["dp"].get_local_rank()
    for step in range(state["step"], state["step"] + args.steps):
        inputs = batch(args, tokenizer, step * args.replicas + replica)
        losses: list[torch.Tensor] = []
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        schedule.step(**inputs, losses=losses, return_outputs=False)
        norm = preshape.clip_grad_norm_(schedule, args.max_norm)
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        if losses:
            loss = torch.stack(losses).detach().mean() / args.replicas
            dist.all_reduce(loss, group=mesh["dp"].get_group())
        if losses and replica == 0:
            at = f"at length {inputs['input_ids'].shape[1]}"
            print(f"step {step + 1}: loss {loss:.6f} {at}, norm {norm:.4f}", flush=True)
    dcp.save(state_at(state["step"] + args.steps), checkpoint_id=checkpoint)
    model.save_pretrained(args.folder / "model")
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(args.folder / "model")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--folder", type=Path, required=True, help="for the checkpoint and the model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--replicas", type=int, default=1, help="ranks that share each stage")
parser.add_argument("--lora", type=int, metavar="RANK", help="train only LoRA adapters")
parser.add_argument("--text", nargs="+", type=Path, default=sorted(DOCS.glob("*.md")))
parser.add_argument("--max-length", type=int, default=256)
parser.add_argument("--backend", default="inductor", help="of torch.compile")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--microbatches", type=int, default=2)
parser.add_argument("--microbatch-size", type=int, default=2)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--max-norm", type=float, default=1.0, help="of the gradient")

if __name__ == "__main__":
    args, device = parser.parse_args(), torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if args.replicas < 1 or int(os.environ["WORLD_SIZE"]) % args.replicas:
        parser.error("--replicas must divide the number of ranks")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, device)
    except preshape.Error as error:
        raise SystemExit(str(error)) from None
    dist.destroy_process_group()
