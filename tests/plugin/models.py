"""Small transformers models, split by hand as trainers do. Each builder returns three stages."""

import copy

import torch
from torch import nn
from transformers import (
    Gemma2Config,
    Gemma2Model,
    GPT2Config,
    GPT2Model,
    LlamaConfig,
    LlamaModel,
    MixtralConfig,
    MixtralModel,
    Qwen2VLConfig,
    Qwen2VLModel,
    Qwen3MoeConfig,
    Qwen3MoeModel,
    T5Config,
    T5Model,
    ViTConfig,
    ViTModel,
)

VOCABULARY = 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


class DecoderPart(nn.Module):
    """The model's own forward over some of its layers, with the rest removed."""

    def __init__(self, model, kept):
        super().__init__()
        self.model = copy.deepcopy(model)
        self.model.layers = nn.ModuleList(self.model.layers[i] for i in kept)
        if 0 not in kept:
            self.model.embed_tokens = None
        if len(model.layers) - 1 not in kept:
            self.model.norm = nn.Identity()

    def forward(self, value, attention_mask=None):
        name = "inputs_embeds" if self.model.embed_tokens is None else "input_ids"
        return self.model(**{name: value}, attention_mask=attention_mask, use_cache=False)[0]


class Chain(nn.Sequential):
    def forward(self, value):
        for module in self:
            value = module(value)
            value = value[0] if isinstance(value, tuple) else value
        return value


class GPT2Embeddings(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.wte, self.wpe, self.drop = model.wte, model.wpe, model.drop

    def forward(self, ids):
        return self.drop(self.wte(ids) + self.wpe(torch.arange(ids.shape[1], device=ids.device)))


class T5Encoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.encoder = copy.deepcopy(model.encoder)

    def forward(self, ids, decoder_ids):
        return self.encoder(ids)[0]


class T5Decoder(nn.Module):
    def __init__(self, model, first):
        super().__init__()
        self.decoder, self.first = copy.deepcopy(model.decoder), first

    def forward(self, encoded, hidden=None, decoder_ids=None):
        inputs = {"input_ids": decoder_ids} if self.first else {"inputs_embeds": hidden}
        hidden = self.decoder(**inputs, encoder_hidden_states=encoded, use_cache=False)[0]
        return (encoded, hidden) if self.first else hidden


def decoder(model):
    return [DecoderPart(model, [index]) for index in range(3)]


def llama():
    return decoder(LlamaModel(LlamaConfig(**SIZES)))


def gemma2():
    return decoder(Gemma2Model(Gemma2Config(**SIZES, sliding_window=4)))


def qwen3_moe():
    config = Qwen3MoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    return decoder(Qwen3MoeModel(config))


def qwen3_moe_bfloat16():
    return [stage.bfloat16() for stage in qwen3_moe()]


def gpt2(dropout=0.0):
    rates = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout}
    sizes = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 3, "n_head": 4}
    model = GPT2Model(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
    return [Chain(GPT2Embeddings(model), model.h[0]), Chain(model.h[1]), Chain(model.h[2])]


def vit():
    sizes = {key: SIZES[key] for key in list(SIZES)[1:5]}
    model = ViTModel(ViTConfig(**sizes, image_size=16, patch_size=8))
    blocks = [module for module in model.modules() if type(module).__name__ == "ViTLayer"]
    return [Chain(model.embeddings, blocks[0]), Chain(blocks[1]), Chain(blocks[2])]


def t5():
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4}
    model = T5Model(T5Config(**sizes, num_layers=1, dropout_rate=0.0))
    return [T5Encoder(model), T5Decoder(model, first=True), T5Decoder(model, first=False)]


def tokens(rows, length):
    return torch.randint(VOCABULARY, (rows, length))


class CachedPart(DecoderPart):
    """For decoding: its layers are the first of a cache that is its own."""

    def __init__(self, model, kept):
        super().__init__(model, kept)
        for index, layer in enumerate(self.model.layers):
            layer.self_attn.layer_idx = index

    def forward(self, value, cache):
        name = "inputs_embeds" if self.model.embed_tokens is None else "input_ids"
        return self.model(**{name: value}, past_key_values=cache, use_cache=True)[0]


def mixtral_eager():
    config = MixtralConfig(**SIZES, num_local_experts=4, experts_implementation="eager")
    return decoder(MixtralModel(config))


IMAGE, IMAGE_START = VOCABULARY - 1, VOCABULARY - 2


class VisionPart(nn.Module):
    """Qwen2-VL's vision tower, embeddings and first layer. It passes the positions on."""

    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)
        self.model.language_model = DecoderPart(model.language_model, [0]).model

    def forward(self, ids, pixels=None, grid=None):
        kinds = (ids == IMAGE).int()
        positions = None
        if pixels is not None:
            positions = self.model.get_rope_index(ids, kinds, image_grid_thw=grid)[0]
        inputs = {"pixel_values": pixels, "image_grid_thw": grid, "position_ids": positions}
        self.model.rope_deltas = None
        return self.model(ids, **inputs, use_cache=False)[0], positions


class PositionedPart(DecoderPart):
    def forward(self, hidden, positions, **_):
        hidden = self.model(inputs_embeds=hidden, position_ids=positions, use_cache=False)[0]
        return (hidden, positions) if isinstance(self.model.norm, nn.Identity) else hidden


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    text = {**SIZES, "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    markers = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START}
    model = Qwen2VLModel(Qwen2VLConfig(text_config=text, vision_config=vision, **markers))
    return [VisionPart(model), *(PositionedPart(model.language_model, [i]) for i in (1, 2))]
