"""Trains a transformers Llama, split by hand, on text whose length changes with every microbatch.

It calls preshape only to keep a tied embedding tied. Stock PyTorch can run it only with --pad.

PRESHAPE=1 torchrun --nproc-per-node 2 examples/hand_split.py
PRESHAPE=1 torchrun --nproc-per-node 2 examples/hand_split.py --compile \\
    --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from __future__ import annotations

import argparse
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import preshape
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

IGNORED = -100
DOCS = Path(__file__).parent.parent / "docs"


class Part(nn.Module):
    """One rank's layers. The model's own forward runs them, with the rest removed."""

    def __init__(self, lm: Any, rank: int, ranks: int) -> None:
        super().__init__()
        self.model, count = lm.model, len(lm.model.layers)
        self.model.layers = self.model.layers[rank * count // ranks : (rank + 1) * count // ranks]
        self.head = lm.lm_head if rank == ranks - 1 else nn.Identity()
        if rank > 0:
            self.model.embed_tokens = None
        if rank < ranks - 1:
            self.model.norm = nn.Identity()

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        name = "inputs_embeds" if self.model.embed_tokens is None else "input_ids"
        return self.head(self.model(**{name: value}, use_cache=False).last_hidden_state)


def load(name: str | None) -> tuple[Any, Callable[[str], list[int]]]:
    """The model and its tokenizer. The default is a small random Llama that reads bytes."""
    torch.manual_seed(0)
    if name is not None:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.train(), AutoTokenizer.from_pretrained(name).encode
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=4, **sizes)
    return LlamaForCausalLM(config), lambda text: list(text.encode())


def microbatches(
    args: argparse.Namespace, encode: Callable[[str], list[int]]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Tokens and the next tokens, one paragraph a row. Padding comes last, so it needs no mask."""
    texts = [path.read_text(encoding="utf-8-sig") for path in args.text]
    paragraphs = [encode(item) for text in texts for item in text.split("\n\n")]
    rows = [torch.tensor(item[: args.max_length + 1]) for item in paragraphs if len(item) > 8]
    if not rows:
        raise SystemExit("the text has no paragraph of more than 8 tokens")
    for group in zip(*[itertools.cycle(rows)] * args.microbatch_size, strict=False):
        length = args.max_length + 1 if args.pad else max(map(len, group))
        tokens = torch.stack(
            [nn.functional.pad(r, (0, length - len(r)), value=IGNORED) for r in group]
        )
        yield tokens[:, :-1].clamp(min=0), tokens[:, 1:]


def joined(parts: list[torch.Tensor], padding: int) -> torch.Tensor:
    rows = [row for part in parts for row in part]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)


def next_token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED
    )


def train(args: argparse.Namespace, device: torch.device) -> Iterator[tuple[float | None, int]]:
    """Yields each step's loss, on the last rank, and its number of tokens that are no padding."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    lm, encode = load(args.model)
    is_tied = lm.config.tie_word_embeddings
    module = Part(lm, rank, ranks).to(device)
    del lm
    for layer in module.model.layers if args.compile else ():
        layer.compile()
    stage = PipelineStage(module, rank, ranks, device)
    schedule = Schedule1F1B(stage, args.microbatches or ranks, loss_fn=next_token_loss)
    if is_tied and ranks > 1:
        preshape.tie_weights(schedule, "model.embed_tokens.weight", "head.weight")
    optimizer = torch.optim.AdamW(module.parameters(), lr=args.lr, fused=True)
    source = microbatches(args, encode)
    for _ in range(args.steps):
        batch = [next(source) for _ in range(args.microbatches or ranks)]
        losses: list[torch.Tensor] = []
        inputs, expected = (
            [part.to(device) for part in parts] for parts in zip(*batch, strict=True)
        )
        if "arg_mbs" in inspect.signature(schedule.step).parameters:
            schedule.step(
                arg_mbs=[(tokens,) for tokens in inputs] if stage.is_first else None,
                target_mbs=expected if stage.is_last else None,
                losses=losses,
                return_outputs=False,
            )
        else:  # An older PyTorch splits one batch itself, so a step has one length.
            first = [joined(inputs, 0)] if stage.is_first else []
            schedule.step(*first, target=joined(expected, IGNORED), losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        count = sum(int((targets != IGNORED).sum()) for _, targets in batch)
        yield torch.stack(losses).mean().item() if losses else None, count


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--model", help="a Llama-like model on huggingface.co")
    made.add_argument("--text", nargs="+", type=Path, default=sorted(DOCS.glob("*.md")))
    made.add_argument("--max-length", type=int, default=256)
    made.add_argument("--pad", action="store_true", help="pad every row to --max-length")
    made.add_argument("--compile", action="store_true", help="compile each layer")
    made.add_argument("--steps", type=int, default=6)
    made.add_argument("--microbatches", type=int, help="default: one for each rank")
    made.add_argument("--microbatch-size", type=int, default=2)
    made.add_argument("--lr", type=float, default=3e-4)
    return made


def main() -> None:
    args = parser().parse_args()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start it with torchrun")
    on_gpu = torch.cuda.is_available()
    device = torch.device("cpu")
    if on_gpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    for step, (loss, tokens) in enumerate(train(args, device), 1):
        if loss is not None:
            print(f"step {step}: loss {loss:.4f} on {tokens} tokens", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
