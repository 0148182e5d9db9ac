"""Small saved models, and a pipeline's first step beside that of transformers in one process."""

import preshape
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import ScheduleGPipe, ScheduleLoopedBFS

TEXT = dict(vocab_size=96, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
TEXT |= dict(intermediate_size=48, pad_token_id=0, bos_token_id=1, eos_token_id=2)
EXPERTS = dict(num_experts=12, num_experts_per_tok=2, moe_intermediate_size=16, head_dim=8)
WHISPER = dict(encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=16, d_model=16)
WHISPER |= dict(decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=16, num_mel_bins=8)
WHISPER |= dict(max_source_positions=10, vocab_size=96, pad_token_id=0, decoder_start_token_id=1)
SMALL = {
    "llama": ("LlamaForCausalLM", TEXT | dict(num_key_value_heads=2, tie_word_embeddings=True)),
    "gpt2": ("GPT2LMHeadModel", dict(vocab_size=96, n_embd=16, n_layer=2, n_head=2)),
    "experts": ("Qwen3MoeForCausalLM", TEXT | EXPERTS | dict(num_key_value_heads=2)),
    "t5": ("T5ForConditionalGeneration", dict(vocab_size=96, d_model=16, d_ff=16, num_layers=1)),
    "vit": ("ViTForImageClassification", TEXT | dict(image_size=16, patch_size=8)),
    "whisper": ("WhisperForConditionalGeneration", WHISPER),
}


def small_model(kind, **changes):
    name, sizes = SMALL[kind]
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**sizes | changes))


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def batch_for(config):
    """Its sizes are not those of the export."""
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(3, 90, (6, 7), generator=random)
    if config.model_type == "vit":
        size = config.image_size
        return {"pixel_values": torch.randn(2, 3, size, size, generator=random)}, ids[:2, 0] % 2
    if config.model_type == "whisper":
        shape = 2, config.num_mel_bins, 2 * config.max_source_positions
        features = torch.randn(shape, generator=random)
        return {"input_features": features, "decoder_input_ids": ids[:2]}, ids[:2].roll(-1, 1)
    if config.is_encoder_decoder:
        return {"input_ids": ids[:, :5], "decoder_input_ids": ids}, ids.roll(-1, 1)
    return {"input_ids": ids}, ids.roll(-1, 1)


def loss_of(logits, target):
    target = target if logits.dim() > target.dim() else target[:, 0] % 2
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten())


def schedule_of(model):
    if len(model.stages) == 1:
        return ScheduleGPipe(model.stages[0], 2, loss_fn=loss_of)
    return ScheduleLoopedBFS(model.stages, 2, loss_fn=loss_of)


def first_step(model, schedule=None):
    """The loss, on the last stage's rank, and the gradient's norm. Dropout is off."""
    schedule = schedule or schedule_of(model)
    preshape.attach(schedule, model.plan)
    for stage in model.stages:
        stage.submod.eval()
    (inputs, target), losses = batch_for(model.config), []
    schedule.step(**inputs if model.stages[0].is_first else {}, target=target, losses=losses)
    norm = preshape.clip_grad_norm_(schedule, 0.1)
    return torch.stack(losses).mean().item() if losses else None, norm.item()


def whole_first_step(model):
    inputs, target = batch_for(model.config)
    (loss := loss_of(model.eval()(**inputs).logits, target)).backward()
    return loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()


def whole_model(name, **options):
    config = transformers.AutoConfig.from_pretrained(name)
    model_class = getattr(transformers, config.architectures[0])
    return model_class.from_pretrained(name, use_kernels=False, **options)


def assert_same_step(steps, expected):
    assert any(loss is not None for loss, _ in steps)
    for loss, norm in steps:
        assert loss is None or loss == pytest.approx(expected[0], rel=1e-5)
        assert norm == pytest.approx(expected[1], rel=2e-4)
