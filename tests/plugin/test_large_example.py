"""examples/large.py on 2 x 2 ranks. LARGE_MODEL names a pretrained model to use, with Inductor."""

import io
import os
import re
from contextlib import redirect_stdout

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ByT5Tokenizer,
    LlamaConfig,
    LlamaForCausalLM,
)

from examples import large
from tests.plugin.ranks import run, values
from tests.plugin.test_devices import GLOO, NCCL
from tests.plugin.trainer import own_device


def save_model(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=384, tie_word_embeddings=True, **sizes, **heads)
    LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="40KB")
    ByT5Tokenizer().save_pretrained(folder)


def one_process(args, steps):
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), args.lr), []
    for step in range(steps):
        losses.append(0)
        for replica in range(args.replicas):
            inputs = large.batch(args, tokenizer, step * args.replicas + replica)
            for tensors in zip(*(t.chunk(args.microbatches) for t in inputs.values()), strict=True):
                part = dict(zip(inputs, tensors, strict=True))
                loss = large.next_token_loss(model(**part).logits, large.targets_of(part))
                (loss := loss / (args.microbatches * args.replicas)).backward()
                losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


def train(args):
    with redirect_stdout(io.StringIO()) as output:
        large.train(args, own_device())
    return output.getvalue()


@pytest.mark.parametrize("backend", [NCCL, GLOO])
def test_it_gives_the_losses_of_one_process_and_resumes(backend, tmp_path):
    if name := os.environ.get("LARGE_MODEL"):
        model = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    else:
        run(1, save_model, model := tmp_path / "model", backend=None)
    text = tmp_path / "text.md"
    text.write_text("\n\n".join("A stage sends on what it has made. " * n for n in range(2, 34)))
    words = f"--folder {tmp_path} --model {model} --replicas 2 --steps 2 --text {text}".split()
    words += ["--max-length", "1024"] if name else ["--max-length", "999", "--lr", "1e-2"]
    words += [] if name or backend == "nccl" else ["--backend", "eager"]
    args = large.parser().parse_args(words)
    printed = "".join(values(run(4, train, args, backend=backend, timeout=300)))
    printed += "".join(values(run(4, train, args, backend=backend, timeout=300)))
    steps, losses, lengths = zip(
        *re.findall(r"step (\d): loss (\S+) at length (\d+)", printed), strict=True
    )
    assert steps == ("1", "2", "3", "4") and len(set(lengths)) == 4
    (expected,) = values(run(1, one_process, args, 4, backend=None))
    print(printed, expected)
    assert list(map(float, losses)) == pytest.approx(expected, rel=2e-4)
