"""examples/large.py on 2 x 2 ranks. LARGE_MODEL names a pretrained model to use."""

import io
import os
import re
from contextlib import redirect_stdout

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel, get_peft_model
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


def pretrained(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def one_process(args, steps):
    """The losses, the norms, and how far the saved and the untrained model's logits are off."""
    model = pretrained(args.model).train()
    if args.lora:
        torch.manual_seed(0)
        model = get_peft_model(model, large.lora(args.lora))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), args.lr), [], []
    for step in range(steps):
        losses.append(0)
        for replica in range(args.replicas):
            inputs = large.batch(args, tokenizer, step * args.replicas + replica)
            for tensors in zip(*(t.chunk(args.microbatches) for t in inputs.values()), strict=True):
                part = dict(zip(inputs, tensors, strict=True))
                target = part.pop("target")
                loss = large.next_token_loss(model(**part).logits, target)
                (loss := loss / (args.microbatches * args.replicas)).backward()
                losses[-1] += loss.item()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_norm).item())
        optimizer.step()
        optimizer.zero_grad()
    folder = args.folder / "model"
    saved = (
        PeftModel.from_pretrained(pretrained(args.model), folder)
        if args.lora
        else pretrained(folder)
    )
    ids = AutoTokenizer.from_pretrained(folder)("A stage sends", return_tensors="pt").input_ids
    with torch.no_grad():
        logits = [each.eval()(ids).logits for each in (model, saved, pretrained(args.model))]
    return losses, norms, [(each - logits[0]).abs().max().item() for each in logits[1:]]


def train(args):
    torch.manual_seed(dist.get_rank())
    with redirect_stdout(io.StringIO()) as output:
        large.train(args, own_device())
    return output.getvalue()


@pytest.mark.parametrize("backend", [NCCL, GLOO])
def test_it_gives_the_losses_of_one_process_and_resumes(backend, tmp_path):
    check(backend, tmp_path, "--backend", "inductor" if backend == "nccl" else "eager")


@pytest.mark.skipif("LARGE_MODEL" not in os.environ, reason="it is slow: make test-pretrained")
def test_it_trains_and_saves_lora_adapters(tmp_path):
    check("gloo", tmp_path, "--backend", "eager", "--lora", "4")


def check(backend, tmp_path, *flags):
    model = name = os.environ.get("LARGE_MODEL")
    if not name:
        run(1, save_model, model := tmp_path / "first", backend=None)
    text = tmp_path / "text.md"
    text.write_text(
        "\n\n".join("A stage sends on what it has made, and more" + " so" * n for n in range(32))
    )
    words = f"--folder {tmp_path} --model {model} --replicas 2 --steps 2 --text {text}".split()
    words += ["--max-length", "1024"] if name else ["--max-length", "999", "--lr", "1e-2"]
    args = large.parser.parse_args([*words, "--max-norm", "0.1", *flags])
    printed = "".join(values(run(4, train, args, backend=backend, timeout=300)))
    printed += "".join(values(run(4, train, args, backend=backend, timeout=300)))
    steps, losses, lengths, norms = zip(
        *re.findall(r"step (\d): loss (\S+) at length (\d+), norm (\S+)", printed), strict=True
    )
    assert steps == ("1", "2", "3", "4") and len(set(lengths)) == 4
    (expected,) = values(run(1, one_process, args, 4, backend=None))
    print(printed, expected)
    assert list(map(float, losses)) == pytest.approx(expected[0], rel=2e-4)
    assert list(map(float, norms)) == pytest.approx(expected[1], rel=2e-3)
    assert min(expected[1]) > args.max_norm
    saved, untrained = expected[2]
    assert saved < 2e-3 * untrained
