"""load_weights gives a stage the weights that transformers would, and no stage runs without any."""

import json

import preshape
import pytest
import torch
import torch.distributed.checkpoint as dcp
from preshape._exported.shards import file_names, read_index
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


def test_the_index_is_followed_and_experts_are_joined_in_order(tmp_path, capfd):
    (model := small_model("experts")).save_pretrained(tmp_path, max_shard_size="30KB")
    small_model("experts").save_pretrained(tmp_path, variant="other")
    assert "model.layers.0.mlp.experts.10.up_proj.weight" in load_file(
        tmp_path / "model.other.safetensors"
    )
    assert_loads(stages := stages_of("experts", "model.layers.1"), tmp_path, model)
    model.model.save_pretrained(tmp_path / "base")
    assert_loads([stages[0].to_empty(device="cpu")], tmp_path / "base", model)
    (tmp_path / read_index(tmp_path / file_names()[1])["model.norm.weight"]).unlink()
    with pytest.raises(preshape.Error, match="is missing"):
        preshape.load_weights(stages[1], tmp_path)
    assert_loads([stages[0].to_empty(device="cpu")], tmp_path, model)
    assert "which another stage may need" in capfd.readouterr().err


def test_a_base_model_fills_its_prefixed_stages_and_the_tied_head(tmp_path):
    (model := small_model("gpt2")).transformer.save_pretrained(tmp_path)
    assert_loads(stages_of("gpt2", "transformer.h.1"), tmp_path, model)


def test_a_key_that_is_renamed_to_another_stage_is_not_taken_as_it_is(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    def swap(_model):
        steps = [("0", "other"), ("1", "0"), ("other", "1")]
        return [WeightRenaming(f"layers.{old}.mlp", f"layers.{new}.mlp") for old, new in steps]

    (model := small_model("llama")).save_pretrained(tmp_path)
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", swap)
    assert_loads(stages_of("llama", "model.layers.1"), tmp_path, model)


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
    save_file(state, tmp_path / "b.safetensors")
    refused("both a.safetensors and b.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    refused(r"is quantised \(gptq\)")
    dcp.save(load_file(tmp_path / "a.safetensors"), checkpoint_id=tmp_path, no_dist=True)
    refused("0.weight is quantised to torch.float8_e4m3fn")


def random_state(stage):
    return {key: torch.randn(value.shape) for key, value in stage.state_dict().items()}


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": "0", "head.safetensors": "1", "model.ema.safetensors": ""},
        {"first.safetensors": "0", "second.safetensors": "01"},
    ],
)
@pytest.mark.parametrize(
    "config", ["not JSON", '{"model_type": "gpt2", "architectures": ["GPT2Model"], "n_head": 7}']
)
def test_a_folder_that_transformers_did_not_write_is_read(stage, tmp_path, files, config):
    state = random_state(stage)
    for name, layers in files.items():
        part = {key: value for key, value in state.items() if key[0] in layers}
        save_file(part or random_state(stage), tmp_path / name)
    (tmp_path / "config.json").write_text(config)
    preshape.load_weights(stage.to_empty(device="cpu"), tmp_path)
    torch.testing.assert_close(stage.state_dict(), state)


def test_the_file_that_the_config_names_is_read(stage, tmp_path):
    save_file(random_state(stage), tmp_path / "model.safetensors")
    save_file(state := random_state(stage), tmp_path / "tuned.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": "tuned.safetensors"}))
    preshape.load_weights(stage.to_empty(device="cpu"), tmp_path)
    torch.testing.assert_close(stage.state_dict(), state)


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
