"""load_weights gives a stage the weights that transformers would, and no stage runs without any."""

import preshape
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.plugin.planning.checks import export
from tests.plugin.pretrained import small_model


def stages_of(kind, cut):
    with torch.device("meta"):
        model, ids = small_model(kind), torch.zeros(2, 5, dtype=torch.long)
    model.config._experts_implementation = "batched_mm"
    program = torch.export.export(model, (ids,), {"use_cache": False})
    plan = preshape.plan(program, [cut])
    return [preshape.stage_module(program, plan, at).to_empty(device="cpu") for at in (0, 1)]


def assert_loads(stages, folder, model):
    for stage in stages:
        preshape.load_weights(stage, folder)
        for name, found in stage.named_parameters():
            assert torch.equal(found, model.get_parameter(name)), name


def test_the_index_is_followed_and_experts_are_joined_in_order(tmp_path):
    (model := small_model("experts")).save_pretrained(tmp_path, max_shard_size="30KB")
    small_model("experts").save_pretrained(tmp_path, variant="other")
    assert "model.layers.0.mlp.experts.10.up_proj.weight" in load_file(
        tmp_path / "model.other.safetensors"
    )
    assert_loads(stages := stages_of("experts", "model.layers.1"), tmp_path, model)
    max(tmp_path.glob("model-*")).unlink()
    with pytest.raises(preshape.Error, match="is missing"):
        preshape.load_weights(stages[0], tmp_path)


def test_a_base_model_fills_its_prefixed_stages_and_the_tied_head(tmp_path):
    (model := small_model("gpt2")).transformer.save_pretrained(tmp_path)
    assert_loads(stages_of("gpt2", "transformer.h.1"), tmp_path, model)


@pytest.fixture
def stage():
    with torch.device("meta"):
        program = export(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(2, 3, 4))
    return preshape.stage_module(program, preshape.plan(program, ["2"]), 0)


def test_quantised_or_ambiguous_files_are_refused(stage, tmp_path):
    state = stage.to_empty(device="cpu").state_dict()

    def refused(message):
        with pytest.raises(preshape.Error, match=message):
            preshape.load_weights(stage, tmp_path)

    save_file({k.replace("1.", "11."): v for k, v in state.items()}, tmp_path / "a.safetensors")
    refused(r"has no 1.weight$")
    save_file({k: v.to(torch.float8_e4m3fn) for k, v in state.items()}, tmp_path / "a.safetensors")
    refused("0.weight is quantised to torch.float8_e4m3fn")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    refused(r"is quantised \(gptq\)")
    save_file(state, tmp_path / "b.safetensors")
    refused("both a.safetensors and b.safetensors")


def test_a_stage_runs_only_when_each_parameter_has_been_filled(stage):
    nn.Sequential(stage).to_empty(device="cpu").double().float()
    with pytest.raises(preshape.Error, match=r"parameter 0.weight, 0.bias, 1.weight, 1.bias\."):
        stage(torch.ones(2, 3, 4))
    stage.get_submodule("0").reset_parameters()
    stage.load_state_dict({"1.bias": torch.ones(4)}, strict=False)
    with pytest.raises(preshape.Error, match=r"parameter 1.weight\."):
        stage(torch.ones(2, 3, 4))
    nn.init.zeros_(stage.get_parameter("1.weight"))
    assert stage(torch.ones(2, 3, 4))[0].eq(1).all()
    with pytest.raises(preshape.Error, match="no values for the parameter"):
        stage.to_empty(device="cpu")(torch.ones(2, 3, 4))


def test_a_compiled_stage_is_checked_with_no_graph_break_and_no_second_compilation(stage):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    with pytest.raises(preshape.Error, match="no values for the parameter"):
        torch.compile(stage.to_empty(device="cpu"), backend="eager")(torch.ones(2, 3, 4))
    torch.compiler.reset()
    for parameter in stage.parameters():
        nn.init.ones_(parameter)
    compiled = torch.compile(stage, backend=backend, fullgraph=True)
    assert all(compiled(torch.ones(2, 3, 4))[0].eq(21).all() for _ in range(2))
    assert len(graphs) == 1
