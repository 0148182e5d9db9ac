"""The C++ example on exported models, in real processes."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from examples.cpp.export_gpt2 import Logits, export, pretrained_gpt2, small_gpt2
from tests.pp import trainer
from tests.pp.trainer import check_training, launch, planned, records, train_in_python

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU for NCCL")
CPU = pytest.param("cpu", marks=pytest.mark.without_gpu)
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])


@pytest.fixture(scope="module")
def trained():
    model = small_gpt2()
    return model, train_in_python(model)


@pytest.mark.parametrize("device", [CPU, CUDA])
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_gpt2_trains_as_in_one_process(tmp_path, small_archive, trained, schedule, device):
    options = ["--preshape", "--schedule", schedule, "--device", device]
    check_training(tmp_path, *trained, *small_archive, *options)
    facts = {(r["mode"], r["warmup_messages"], r["probe_forwards"]) for r in records(tmp_path)}
    assert facts == {("planned", 0, 0)}


def test_without_the_flag_each_new_length_costs_a_round(tmp_path, small_archive, trained):
    check_training(tmp_path, *trained, *small_archive)
    assert [r["warmup_messages"] for r in records(tmp_path) if r["rank"] == 1] == [12, 0, 0]


@pytest.mark.skipif("PRETRAINED_GPT2" not in os.environ, reason="make test-cpp-pretrained")
def test_pretrained_gpt2(tmp_path):
    model = pretrained_gpt2("openai-community/gpt2")
    export(model, tmp_path / "gpt2.pt2")
    options = planned(tmp_path / "gpt2.pt2", "--stages", "4")
    losses = train_in_python(model)
    for schedule in ("gpipe", "1f1b"):
        flags = ["--preshape", "--schedule", schedule]
        check_training(tmp_path, model, losses, *options, *flags, tolerance=1e-3)


def test_llama_with_a_frozen_first_stage(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 100}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    llama = LlamaForCausalLM(LlamaConfig(**sizes, **heads, use_cache=False))
    llama.transformer = llama.model
    llama.model.embed_tokens.requires_grad_(False)
    model = Logits(llama)
    export(model, tmp_path / "llama.pt2")
    split = "transformer.layers.0,transformer.layers.1"
    options = planned(tmp_path / "llama.pt2", "--split", split)
    check_training(tmp_path, model, train_in_python(model), *options, "--preshape", ranks=3)


class Awkward(torch.nn.Module):
    """Nested graphs, arithmetic on sizes, lists, a mutated buffer and an in-place start."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(97, 8)
        self.relu = torch.nn.ReLU(inplace=True)
        self.mix = torch.nn.Linear(8, 8)
        self.norm = torch.nn.BatchNorm1d(8)
        self.head = torch.nn.Linear(8, 97)

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.relu(self.embed(tokens).transpose(1, 2) * 2)
        x = self.norm(x).transpose(1, 2) * ((-length) // 3 % 5 + length / 4)
        with torch.no_grad():
            peak = x.abs().amax(dim=-1, keepdim=True) + 1
        with torch.autocast("cpu", dtype=torch.bfloat16):
            mixed = self.mix(x / peak)
        left, right = mixed.float().chunk(2, dim=-1)
        x = torch.cat([right, left], -1)[:, torch.arange(length).flip(0)].contiguous()
        return self.head(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))


def test_awkward_operators_replay_with_autograd(tmp_path):
    torch.manual_seed(0)
    model = Awkward()
    export(model, tmp_path / "awkward.pt2")
    options = planned(tmp_path / "awkward.pt2", "--split", "relu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "cond", lambda test, yes, no, given: (yes if test else no)(*given))
        losses = train_in_python(model)
    check_training(tmp_path, model, losses, *options, "--preshape", ranks=2)


class Modal(torch.nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(97, 8), torch.nn.Linear(8, 97)
        self.norm, self.drop = torch.nn.BatchNorm1d(8), torch.nn.Dropout(rate)

    def forward(self, tokens):
        x = self.drop(self.norm(self.embed(tokens).mT).mT)
        rate = self.drop.p * self.training
        return self.head(torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=rate))


@pytest.mark.parametrize(("mode", "rate"), [("eval", 0.5), ("train", 0.0)])
def test_a_stage_switches_its_mode_and_evaluates_in_evaluation_mode(tmp_path, mode, rate):
    model = Modal(rate).train(mode != "train")
    export(model, tmp_path / "modal.pt2")
    options = [*planned(tmp_path / "modal.pt2", "--split", "drop"), "--mode", mode, "--evaluate"]
    losses = train_in_python(model.train(mode == "train"))
    output = check_training(tmp_path, model, losses, *options, "--preshape", ranks=2)
    tokens = torch.arange(10).view(2, -1) * 7 + 8
    logits = model.eval()(tokens % 97).flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, (tokens.flatten() + 7) % 97)
    assert float(output.split("evaluation:")[1]) == pytest.approx(expected.item(), rel=1e-4)
    assert ("train() cannot switch all" in output) == (mode == "train")


def assert_all_fail(endings, message):
    assert all(status == 1 and message in output for output, status in endings), endings


def test_a_plan_for_another_model(tmp_path, small_archive):
    export(small_gpt2(width=8, layers=1), tmp_path / "other.pt2")
    endings = launch(tmp_path, *small_archive, "--model", tmp_path / "other.pt2", "--preshape")
    assert_all_fail(endings, "another model")


@pytest.mark.parametrize(("ranks", "message"), [(2, "the job has 2 ranks"), (5, "none for rank 4")])
def test_the_wrong_number_of_ranks(tmp_path, small_archive, ranks, message):
    assert_all_fail(launch(tmp_path, *small_archive, "--preshape", ranks=ranks), message)


def test_a_batch_outside_the_plan(tmp_path, small_archive):
    plan = json.loads(small_archive[-1].read_text())
    plan["conditions"].append("input_ids_dim1 <= 20")
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    options = ["--plan", tmp_path / "plan.json", "--lengths", "8,8,8,8,21", "--preshape"]
    assert_all_fail(launch(tmp_path, *small_archive, *options), "input_ids_dim1 <= 20")


def test_a_rank_that_never_starts(tmp_path, small_archive):
    endings = launch(tmp_path, *small_archive, "--preshape", "--timeout", 4, absent=[2])
    assert_all_fail(endings, "2 did not reach the agreement within 4 s")


def test_the_time_command_under_torchrun(small_archive):
    torchrun = [trainer.TOOLS / "torchrun", "--standalone", "--local-addr", "127.0.0.1"]
    train = ["--nproc-per-node", "4", "--no-python", trainer.TRAIN, *small_archive, "--preshape"]
    command = [trainer.TOOLS / "preshape", "time", "--runs", "1", "--json", "--", *torchrun, *train]
    summary = json.loads(subprocess.check_output(command, env=os.environ | trainer.LOOPBACK))
    messages = [summary[name]["warmup_messages"]["median"] for name in ("off", "cold", "warm")]
    assert (messages, summary["warnings"]) == ([12, 0, 0], [])


def test_a_project_outside_the_checkout_builds_and_trains(tmp_path, small_archive, trained):
    def cmake(*arguments):
        subprocess.run([trainer.TOOLS / "cmake", *arguments], check=True, cwd=tmp_path)

    cmake("--install", trainer.BUILD, "--prefix", tmp_path / "first prefix")
    prefix = (tmp_path / "first prefix").rename(tmp_path / "moved prefix")
    shutil.copytree(trainer.ROOT / "examples" / "cpp", tmp_path / "project")
    # Each installed header must find all that it includes, under the prefixed path too.
    headers = [path.relative_to(prefix / "include") for path in prefix.rglob("*.h")]
    assert [path.name for path in headers if "protocol" in path.parts] == ["settings.h"]
    with (tmp_path / "project" / "train.cpp").open("a") as source:
        source.writelines(f"#include <{header}>\n" for header in headers)
    cmake("-S", "project", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    cmake("--build", "build")
    program = tmp_path / "build" / "train"
    check_training(tmp_path, *trained, *small_archive, program=program, env={"PRESHAPE": "1"})
