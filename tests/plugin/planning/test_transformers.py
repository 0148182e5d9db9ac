"""A plan from one trace gives the true boundaries at other sizes, by rules alone."""

import preshape
import pytest
import torch
import transformers

from tests.plugin.planning.checks import check_training, described, export, listed

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(intermediate_size=24, num_key_value_heads=2, **SMALL)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(intermediate_size=24, **SMALL)
    ),
}
BLOCKS = {"llama": "model.layers", "gpt2": "transformer.h", "bert": "bert.encoder.layer"}


class Logits(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, ids, mask=None):
        return self.net(ids, attention_mask=mask, use_cache=False).logits


class Recorder(torch.fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        if isinstance(result, torch.Tensor):
            self.seen[node.name] = described(result)
        return result


def real_values(program, model, inputs):
    state = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    state = program.constants | state
    specs = program.graph_signature.input_specs
    recorder = Recorder(program.graph_module)
    recorder.seen = {}
    recorder.run(*(state[spec.target] for spec in specs if spec.target), *inputs)
    return recorder.seen


def batch(name, rows, length):
    ids = torch.randint(50, (rows, length))
    return (ids, (ids > 5).long()) if name == "bert" else (ids,)


@pytest.mark.parametrize("name", MODELS)
def test_one_trace_gives_other_sizes_and_trains(name, tmp_path):
    torch.manual_seed(0)
    model = Logits(MODELS[name]()).train()
    program = export(model, *batch(name, 2, 8))
    torch.export.save(program, tmp_path / "model.pt2")
    split = [f"net.{BLOCKS[name]}.{index}" for index in (1, 2)]
    plan = preshape.plan(tmp_path / "model.pt2", split=split, rules_only=True)

    assert plan == preshape.plan(program, split=split)
    assert [tie["stages"] for tie in plan.tied] == {"llama": []}.get(name, [[0, 2]])
    for sizes in [(3, 5), (1, 17), (7, 2)]:
        inputs = batch(name, *sizes)
        seen = real_values(program, model, inputs)
        for boundary in plan.boundaries(*(tensor.shape for tensor in inputs)):
            assert [listed(entry) for entry in boundary] == [seen[e["name"]] for e in boundary]
            # Masks and rotary tables that follow from sizes are recomputed, and not sent.
            assert len(boundary) == (2 if name == "bert" else 1)
    check_training(model, program, plan, *batch(name, 1, 6))
