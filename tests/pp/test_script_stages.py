"""The C++ example on a GPT-2 that was split by hand and saved as TorchScript."""

import json
import shutil

import pytest
import torch
import xxhash
from torch.jit._trace import trace

from examples.cpp.export_gpt2 import small_gpt2
from tests.pp.trainer import check_training, records, train_in_python

pytestmark = pytest.mark.filterwarnings("ignore")


class Embed(torch.nn.Module):
    def __init__(self, transformer):
        super().__init__()
        self.words, self.places = transformer.wte, transformer.wpe

    def forward(self, tokens):
        return self.words(tokens) + self.places(torch.arange(tokens.shape[1]))


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    gpt2 = small_gpt2(tie_word_embeddings=False)
    parts = [[block] for block in gpt2.transformer.h]
    parts[0].insert(0, Embed(gpt2.transformer))
    parts[-1] += [gpt2.transformer.ln_f, gpt2.lm_head]
    model = torch.nn.Sequential(*(torch.nn.Sequential(*part) for part in parts))
    value = tokens = torch.arange(32).view(2, 16)
    for index, stage in enumerate(model):
        trace(stage, value, check_trace=False).save(folder / f"stage{index}.pt")
        value = stage(value).detach()
    torch.testing.assert_close(value, gpt2(tokens))
    return model, train_in_python(model), "--model", folder


def test_the_stages_train_as_in_one_process_cold_and_warm(tmp_path, stages):
    for schedule in ("gpipe", "1f1b"):
        options = ["--preshape", "--schedule", schedule]
        check_training(tmp_path, *stages, *options, name="{rank}.{name}")
    steps = records(tmp_path)
    assert {(step["mode"], step["warmup_messages"]) for step in steps} == {("planned", 0)}
    primed = [s for s in steps if any(p["phase"] == "prime" for p in s["spans"])]
    assert len(primed) == 8
    first_steps = [step for step in steps if (step["rank"], step["step"]) == (0, 1)]
    assert [(s["cache"], s["traces"] > 0) for s in first_steps] == [("miss", True), ("hit", False)]


def make_stale(cache):
    """Leaves valid entries that predict a narrower boundary. Returns how many formulas changed."""
    changed = 0
    for file in cache.iterdir():
        head, body = file.read_text().splitlines()
        entry = json.loads(body)
        entry["value"]["seen"] = []
        for case in entry["value"]["cases"]:
            case["plan"]["boundaries"][0][0]["shape"][-1] -= 1
            changed += 1
        body = json.dumps(entry) + "\n"
        file.write_text(
            f"{head.rpartition(' ')[0]} {xxhash.xxh128_hexdigest(body.encode())}\n{body}"
        )
    return changed


def test_a_stale_cache_is_corrected_for_good(tmp_path, stages):
    def corrections():
        shutil.rmtree(tmp_path / "report", ignore_errors=True)
        check_training(tmp_path, *stages, "--preshape", name="{rank}.{name}")
        return sum(each["corrections"] for r in records(tmp_path) for each in r["boundaries"])

    assert corrections() == 0
    assert make_stale(tmp_path / "cache") > 0
    assert corrections() > 0
    assert corrections() == 0


class Sift(torch.nn.Module):
    """Sends only the rows of some tokens, and says which."""

    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(97, 8)

    def forward(self, tokens):
        kept = tokens % 3 != 0
        return self.words(tokens[kept]), kept


class Spread(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(8, 97)

    def forward(self, rows, kept):
        blank = rows.new_zeros(kept.shape[0], kept.shape[1], 8)
        return self.head(blank.index_put((kept,), rows))


class Sifted(torch.nn.Sequential):
    def forward(self, tokens):
        return self[1](*self[0](tokens))


def test_a_size_that_depends_on_values(tmp_path):
    model = Sifted(Sift(), Spread())
    tokens = torch.arange(32).view(2, 16)
    trace(model[0], tokens).save(tmp_path / "stage0.pt")
    trace(model[1], model[0](tokens)).save(tmp_path / "stage1.pt")
    options = model, train_in_python(model), "--model", tmp_path, "--preshape"
    for _ in ("cold", "warm"):
        check_training(tmp_path, *options, name="{rank}.{name}", ranks=2)
    steps = [step for step in records(tmp_path) if step["rank"] == 0]
    assert {step["probe_forwards"] for step in steps} == {0}
    assert steps[-1]["boundaries"][0]["state"] == "bounded"
