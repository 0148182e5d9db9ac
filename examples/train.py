"""Trains a transformers language model in a pipeline, one stage on each rank.

torchrun --nproc-per-node 2 examples/train.py --preshape
torchrun --nproc-per-node 4 examples/train.py --preshape --model openai-community/gpt2
python examples/train.py --export model.pt2
"""

from __future__ import annotations

import argparse
import os

import preshape
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}


class Logits(nn.Module):
    """Token ids in, logits out."""

    def __init__(self, lm: nn.Module) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.lm(ids, use_cache=False).logits


def load_model(name: str | None) -> Logits:
    torch.manual_seed(0)
    if name is not None:
        return Logits(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    config = LlamaConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return Logits(LlamaForCausalLM(config))


def export(model: nn.Module) -> torch.export.ExportedProgram:
    """One trace, with symbols for the batch size and the length."""
    dynamic = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    return torch.export.export(
        model, (torch.zeros(2, 8, dtype=torch.long),), dynamic_shapes=(dynamic,)
    )


def next_token_loss(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def counting_batch(step: int, rows: int, length: int) -> torch.Tensor:
    """Runs of consecutive tokens, which a model can learn."""
    starts = torch.randint(64, (rows, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(length)) % 1024


def train(args: argparse.Namespace, program: torch.export.ExportedProgram) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    if args.preshape_plan:
        plan = preshape.Plan.load(args.preshape_plan)
    elif args.split:
        plan = preshape.plan(program, split=args.split.split(","))
    else:
        plan = preshape.plan(program, stages=ranks)
    preshape.enable(args, plan=plan)
    module = preshape.stage_module(program, plan, rank).to(device)
    stage = PipelineStage(module, rank, ranks, device)
    microbatches = args.microbatches or ranks
    schedule = SCHEDULES[args.schedule](stage, microbatches, loss_fn=next_token_loss)
    optimizer = torch.optim.AdamW(module.parameters(), lr=args.lr)

    for step in range(1, args.steps + 1):
        ids = counting_batch(step, microbatches * args.microbatch_size, args.length).to(device)
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        inputs = (ids,) if stage.is_first else ()
        schedule.step(*inputs, target=ids, losses=losses, return_outputs=False)
        optimizer.step()
        if stage.is_last:
            print(f"step {step}: loss {torch.stack(losses).mean().item():.4f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a model on huggingface.co; default: a small random Llama")
    parser.add_argument("--export", metavar="FILE", help="save the traced model, and do not train")
    parser.add_argument("--split", help="modules that begin stages 1, 2, ...; default: balanced")
    parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--microbatches", type=int, help="default: one for each rank")
    parser.add_argument("--microbatch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--lr", type=float, default=3e-4)
    preshape.add_arguments(parser)
    args = parser.parse_args()
    if not args.export and "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, or give --export")

    program = export(load_model(args.model))
    if args.export:
        torch.export.save(program, args.export)
    else:
        train(args, program)


if __name__ == "__main__":
    try:
        main()
    except preshape.Error as error:
        raise SystemExit(str(error)) from None
