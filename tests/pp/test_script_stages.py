"""The C++ example on a GPT-2 that was split by hand and saved as TorchScript."""

import pytest
import torch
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
    first_steps = [step for step in steps if (step["rank"], step["step"]) == (0, 1)]
    assert [(s["cache"], s["traces"] > 0) for s in first_steps] == [("miss", True), ("hit", False)]
