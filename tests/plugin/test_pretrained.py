"""preshape.from_pretrained and save_pretrained, on small models in local folders.

Importing transformers is most of a launch's cost, so each test makes several checks in one.
"""

import itertools
import json
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import preshape
import pytest
import torch
import torch.distributed as dist
import transformers
from preshape._exported.shards import read_index
from preshape._pretrained import drafts
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import ScheduleGPipe, ScheduleZBVZeroBubble
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.utils.generic import maybe_autocast

from tests.plugin.pretrained import (
    SMALL,
    assert_same_step,
    batch_for,
    first_step,
    line,
    loss_of,
    schedule_of,
    small_model,
    whole_first_step,
    whole_model,
)
from tests.plugin.ranks import logs, run, values

transformers.logging.disable_progress_bar()


def saved(folder, make, **options):
    if dist.get_rank() == 0:
        make().save_pretrained(folder, **options)
    dist.barrier()
    return folder


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def check_step(model, whole, schedule=None):
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, first_step(model, schedule))
    assert_same_step(steps, whole_first_step(whole))


def keys_in(folder):
    return sorted(key for file in folder.glob("*.safetensors") for key in load_file(file))


def each_architecture(root):
    for kind in SMALL:
        folder = saved(root / kind, lambda kind=kind: small_model(kind), max_shard_size="20KB")
        model = preshape.from_pretrained(folder, 2, line())
        model.save_pretrained(copy := root / f"{kind}-saved")
        assert keys_in(copy) == keys_in(folder), kind
        assert_same_weights(whole_model(copy), whole := whole_model(folder))
        check_step(model, whole)


def test_each_architecture_steps_and_saves_as_transformers_does(tmp_path):
    assert "cannot switch" not in logs(run(2, each_architecture, tmp_path))


def on_a_grid(root):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    folder = saved(root / "experts", lambda: small_model("experts", vocab_size=97))
    blocks = []
    model = preshape.from_pretrained(folder, 2, mesh, wrap_block=blocks.append)
    assert [type(each).__name__ for each in blocks] == ["FSDPQwen3MoeDecoderLayer"]
    whole = whole_model(folder)
    assert (
        sum(each.to_local().numel() for each in model.parameters()) < 0.3 * whole.num_parameters()
    )
    schedule, (inputs, target) = schedule_of(model), batch_for(model.config)
    preshape.attach(schedule, model.plan)
    with torch.no_grad():
        schedule.eval(**inputs if model.stages[0].is_first else {}, target=target)
    optimizers = [torch.optim.SGD(each.parameters(), 1.0) for each in (model, whole)]
    check_step(model, whole, schedule)
    for optimizer in optimizers:
        optimizer.step()
    model.save_pretrained(folder)
    torch.testing.assert_close(whole_model(folder).state_dict(), whole.state_dict())


def test_sharded_experts_are_loaded_clipped_and_saved_over_their_source(tmp_path):
    run(4, on_a_grid, tmp_path)


def new_weights(root):
    from peft import LoraConfig, PeftModel, get_peft_model

    folder = saved(root / "llama", lambda: small_model("llama"))
    classifier = transformers.AutoModelForSequenceClassification
    torch.manual_seed(dist.get_rank())
    model = preshape.from_pretrained(folder, 2, line(), model_class=classifier, num_labels=3)
    model.save_pretrained(root / "classifier")
    torch.manual_seed(0)
    assert_same_weights(
        whole_model(root / "classifier"), classifier.from_pretrained(folder, num_labels=3)
    )

    folder = saved(root / "vit", lambda: small_model("vit"))
    with pytest.raises(
        preshape.Error, match=r"classifier.weight is \[2, 32\] in .* \[5, 32\] here"
    ):
        preshape.from_pretrained(folder, 2, line(), num_labels=5)
    options = {"num_labels": 5, "ignore_mismatched_sizes": True}
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["classifier", "projection"])
    torch.manual_seed(dist.get_rank())
    model = preshape.from_pretrained(folder, 2, line(), peft_config=config, **options)
    torch.manual_seed(0)
    check_step(model, whole := get_peft_model(whole_model(folder, **options), config))
    for each in (model, whole):
        torch.optim.SGD(each.parameters(), 1.0).step()
    model.save_pretrained(root / "adapter")
    found = PeftModel.from_pretrained(whole_model(folder, **options), root / "adapter")
    inputs, _ = batch_for(model.config)
    torch.testing.assert_close(found(**inputs).logits, whole(**inputs).logits)

    for option in ({"use_dora": True}, {"init_lora_weights": "pissa"}):
        with pytest.raises(preshape.Error, match="from the pretrained weights"):
            preshape.from_pretrained(folder, 2, line(), peft_config=LoraConfig(**option))
    with pytest.raises(preshape.Error, match="aLoRA"):
        config = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3])
        preshape.from_pretrained(root / "llama", 2, line(), peft_config=config)
    with pytest.raises(preshape.Error, match="holds a PEFT adapter"):
        preshape.from_pretrained(root / "adapter", 2, line())

    # PEFT adapts fused experts inside an autocast region.
    folder = saved(root / "experts", lambda: small_model("experts"))
    config = LoraConfig(target_modules=["up_proj", "gate_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    model = preshape.from_pretrained(folder, 2, line(), peft_config=config)
    check_step(model, get_peft_model(whole_model(folder), config))


def test_new_heads_and_adapters_get_the_values_that_their_library_gives(tmp_path):
    assert "has no weights for score.weight" in logs(run(2, new_weights, tmp_path))


def odd_checkpoints(root):
    folder = saved(root / "parted", lambda: small_model("llama", num_hidden_layers=4))
    if dist.get_rank() == 0:
        weights = load_file(folder / "model.safetensors") | {"lm_head.weight": torch.randn(96, 32)}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    dist.barrier()
    model = preshape.from_pretrained(folder, 4, line(), layout="v")
    assert not model.plan.tied
    assert [stage.stage_index for stage in model.stages] == [[0, 3], [1, 2]][dist.get_rank()]
    check_step(model, whole_model(folder), ScheduleZBVZeroBubble(model.stages, 2, loss_fn=loss_of))

    folder = saved(root / "unused", lambda: small_model("gpt2").transformer)
    model = preshape.from_pretrained(folder, ["transformer.h.1"], line(), model_class=WithUnused)
    for _ in range(2):
        model.save_pretrained(folder)
    assert "spare.weight" in keys_in(folder) and len(keys_in(folder)) == len(set(keys_in(folder)))
    check_step(model, WithUnused.from_pretrained(folder))


class WithUnused(transformers.GPT2LMHeadModel):
    """As in multimodal models, `use_cache` is not among the forward's own keywords."""

    def __init__(self, config):
        super().__init__(config)
        self.spare = torch.nn.Linear(3, 3)

    def forward(self, input_ids):
        return super().forward(input_ids)


def additions(root):
    def add_gain(block):
        block.gain = torch.nn.Parameter(torch.full((3,), 2.0))

    folder = saved(root / "gpt2", lambda: small_model("gpt2"))
    model = preshape.from_pretrained(folder, 2, line(), model_class=WithLoss, wrap_block=add_gain)
    (gain,) = [p for name, p in model.stages[0].submod.named_parameters() if "gain" in name]
    assert gain.tolist() == [2.0] * 3
    model.save_pretrained(root / "saved")

    model.stages[0].submod.eval()
    schedule, (inputs, _) = ScheduleGPipe(model.stages[0], 2), batch_for(model.config)
    with torch.autocast("cpu"), torch.no_grad():
        outputs = schedule.step(**inputs if model.stages[0].is_first else {})
        expected = WithLoss.from_pretrained(folder)(**inputs)
    if outputs is not None:
        torch.testing.assert_close(outputs[1].mean(), expected.aux_loss, rtol=1e-2, atol=0)

    if dist.get_rank() == 1:
        del model.stages[0].submod.transformer.ln_f
    with pytest.raises(preshape.Error, match=r"renamed or removed the weight transformer\.ln_f"):
        model.save_pretrained(root / "saved")


class WithLoss(transformers.GPT2LMHeadModel):
    """It has a scalar output, which stays in float32 under autocast."""

    def forward(self, input_ids):
        logits = super().forward(input_ids).logits
        with maybe_autocast(logits.device.type, enabled=False):
            loss = (logits.float() @ logits.float().mT).mean()
        return MoeCausalLMOutputWithPast(logits=logits, aux_loss=loss)


def test_an_auxiliary_loss_an_autocast_region_and_weights_that_a_wrapper_adds(tmp_path):
    assert "gain is no part of the transformers model" in logs(run(2, additions, tmp_path))


def test_a_parted_tie_a_missing_prefix_and_an_unused_weight(tmp_path):
    run(2, odd_checkpoints, tmp_path)


def launches(folder):
    saved(folder, lambda: small_model("llama", num_hidden_layers=4))
    exports, export = [], torch.export.export
    torch.export.export = lambda *args, **kwargs: exports.append(0) or export(*args, **kwargs)

    def count(stages=2, **options):
        exports.clear()
        model = preshape.from_pretrained(folder, stages, line(), **options)
        check_step(
            model, whole_model(folder, **{k: v for k, v in options.items() if k != "inputs"})
        )
        return len(exports)

    other_sizes = {"input_ids": torch.ones(1, 30, dtype=torch.long)}
    counts = [count(), count(4), count(inputs=other_sizes), count(rms_norm_eps=0.5)]
    # Kernel libraries replace a function that the forward calls.
    transformers.models.llama.modeling_llama.rotate_half = lambda x: 9 * x
    return [*counts, count()]


def test_one_rank_exports_and_only_when_the_model_has_changed(tmp_path):
    assert values(run(2, launches, tmp_path / "model")) == [[1, 0, 0, 1, 1], [0] * 5]
    assert values(run(2, launches, tmp_path / "moved")) == [[0] * 5] * 2


class Branching(transformers.LlamaForCausalLM):
    def forward(self, input_ids):
        return super().forward(input_ids if input_ids.sum() > 3 else input_ids + 1)


def bad_inputs(root):
    def refused(message, name, stages=2, **options):
        with pytest.raises(preshape.Error, match=message) as caught:
            preshape.from_pretrained(name, stages, line(), **options)
        messages.append(str(caught.value))

    def damaged(name, damage):
        folder = saved(root / name, lambda: small_model("llama"), max_shard_size="20KB")
        if dist.get_rank() == 0:
            damage(max(folder.glob("*.safetensors")))
        dist.barrier()
        return folder

    def quantise(file):
        config = json.loads((path := file.with_name("config.json")).read_text())
        path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))

    messages, good = [], damaged("good", lambda file: None)
    refused("no/model is no folder, and no model that", "no/model", local_files_only=True)
    refused("nowhere is no folder", root / "nowhere", local_files_only=True)
    refused("has no config.json", root)
    refused(r"-of-\d+.safetensors is missing", damaged("missing", Path.unlink))
    refused("is cut short or damaged", damaged("cut", lambda file: os.truncate(file, 900)))
    refused(r"is quantised \(awq\)", damaged("awq", quantise))
    refused(r"cannot export .* at test_pretrained.py:\d+", good, model_class=Branching)
    refused("cannot make 40 stages: the model has only", good, 40)
    refused("cannot share 3 stages evenly", good, 3)
    refused("ask for different stages: 2 in .*, 4 in", good, 2 + 2 * dist.get_rank())
    refused("dtpye is no option", good, dtpye="float32")
    refused("subfolder is no option", good, subfolder="other")
    refused("which is most of a Renamed", good, model_class=Renamed)
    with pytest.raises(preshape.Error if dist.get_rank() else ZeroDivisionError, match="by zero"):
        preshape.from_pretrained(good, 2, line(), wrap_stage=lambda _: 1 / dist.get_rank())
    return messages


class Renamed(transformers.LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.body = transformers.LlamaModel(config)
        self.post_init()


def test_bad_input_gives_every_rank_the_same_message(tmp_path):
    first, second = values(run(2, bad_inputs, tmp_path))
    print(*first, sep="\n")
    assert first == second and not any("\n" in message for message in first)


def failing_saves(root):
    folder = saved(root / "model", lambda: small_model("llama"))
    first = small_model("llama")
    first.load_state_dict(whole_model(folder).state_dict())
    model = preshape.from_pretrained(folder, 2, line())
    (folder / "tokenizer.json").write_text("{}")
    for parameter in model.parameters():
        parameter.detach().zero_()

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000 if dist.get_rank() else limits[0], limits[1]))
    with pytest.raises(preshape.Error, match=r"rank 1 cannot save to .*too large"):
        model.save_pretrained(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_weights(whole_model(folder), first)
    with pytest.raises(preshape.Error, match="cannot save to"):
        model.save_pretrained(folder / "tokenizer.json")

    # Whenever a save is killed, the folder holds one whole model: look after each change to it.
    seen = []

    def looking(change):
        def look(*args, **kwargs):
            change(*args, **kwargs)
            state = whole_model(folder).state_dict()
            old = all(torch.equal(state[name], each) for name, each in first.state_dict().items())
            seen.append("old" if old else {each.mean().item() for each in state.values()})

        return look

    for name in ("rename", "replace", "unlink"):
        setattr(Path, name, looking(getattr(Path, name)))
    for value in (1.0, 2.0):
        for parameter in model.parameters():
            parameter.detach().fill_(value)
        model.save_pretrained(folder)
    return [each for at, each in enumerate(seen) if each not in seen[:at]], sorted(
        os.listdir(folder)
    )


def test_a_save_that_fails_or_is_killed_leaves_a_whole_model(tmp_path):
    seen, files = run(2, failing_saves, tmp_path)[0].value
    assert seen == ["old", {1.0}, {2.0}]
    assert [name for name in files if not name.endswith("-of-00002.safetensors")] == [
        "config.json",
        "generation_config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
    ]
    assert len(files) == 6


@pytest.mark.parametrize("has_links", [True, False])
def test_a_new_config_and_its_weights_take_effect_together(tmp_path, monkeypatch, has_links):
    """The save is stopped at each rename in turn. With no links it is only run to its end."""

    def held(folder):
        index = folder / "model.safetensors.index.json"
        single = (folder / "model.safetensors").exists()
        weights = folder / ("model.safetensors" if single else read_index(index)["weight"])
        return (folder / "config.json").read_text(), weights.read_text()

    def replace_until(left):
        def replace(path, target):
            if next(left) == 0:
                raise KeyboardInterrupt
            os.replace(path, target)

        return replace

    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", Mock(side_effect=PermissionError))
    seen = []
    for renames in range(12) if has_links else [12]:
        (folder := tmp_path / str(renames)).mkdir()
        draft = drafts.begin(folder)
        for path in (folder / "config.json", folder / "model.safetensors"):
            path.write_text("old")
        for path in (draft / "config.json", draft / "part"):
            path.write_text("new")
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "replace", replace_until(itertools.count(renames, -1)))
            drafts.publish_shards(draft, folder, {"part": ["weight"]}, 3)
        seen.append(held(folder))
        drafts.discard(folder)
        assert held(folder) == seen[-1] and not any(map(Path.is_symlink, folder.iterdir()))
    assert seen[-1] == ("new", "new") and set(seen) <= {("old", "old"), ("new", "new")}
