"""Models as they are on the Hugging Face Hub. `make test-pretrained` runs these."""

import os

import preshape
import pytest
import torch

from tests.plugin.pretrained import (
    assert_same_step,
    first_step,
    line,
    whole_first_step,
    whole_model,
)
from tests.plugin.ranks import launch, run, values

pytestmark = pytest.mark.skipif(
    not os.environ.get("PUBLISHED_MODELS"), reason="it downloads models: make test-pretrained"
)
NAMES = """HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2 google-t5/t5-small
google/vit-base-patch16-224 openai/whisper-tiny"""


def pipelined(name, folder):
    model = preshape.from_pretrained(name, 2, line(), dtype=torch.float32)
    model.save_pretrained(folder)
    return first_step(model)


def whole(name, folder):
    model = whole_model(name, dtype=torch.float32)
    torch.testing.assert_close(whole_model(folder).state_dict(), model.state_dict(), rtol=0, atol=0)
    return whole_first_step(model)


@pytest.mark.parametrize("name", NAMES.split())
def test_the_first_step_and_the_saved_weights_are_those_of_transformers(name, tmp_path):
    steps = values(run(2, pipelined, name, tmp_path, timeout=300))
    (expected,) = values(run(1, whole, name, tmp_path, backend=None))
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    print(name, steps, expected)
    assert_same_step(steps, expected)


def test_a_name_that_the_hub_does_not_know(tmp_path):
    for outcome in launch(2, pipelined, "openai-community/gpt2-misspelt", tmp_path):
        assert "gpt2-misspelt is no folder, and no model that" in outcome.error
        print(outcome.error)
