"""Exports GPT-2 for train.cpp, with any batch size and length."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}


class Logits(torch.nn.Module):
    """The model with one tensor in and one out."""

    def __init__(self, model: GPT2LMHeadModel) -> None:
        super().__init__()
        self.transformer = model.transformer
        self.lm_head = model.lm_head

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.lm_head(self.transformer(input_ids).last_hidden_state)


def small_gpt2(width: int = 64, layers: int = 4, **config: object) -> Logits:
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_embd": width, "n_layer": layers, "n_head": 4}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return Logits(GPT2LMHeadModel(GPT2Config(**sizes, **tokens, **NO_DROPOUT, **config)))


def pretrained_gpt2(name: str) -> Logits:
    return Logits(GPT2LMHeadModel.from_pretrained(name, **NO_DROPOUT))


def export(model: Logits, path: Path) -> None:
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    example = torch.zeros(2, 16, dtype=torch.long)
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=(sizes,)), path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .pt2 file to write")
    parser.add_argument("--model", help="such as openai-community/gpt2; default: a small new one")
    args = parser.parse_args()
    export(pretrained_gpt2(args.model) if args.model else small_gpt2(), args.output)
