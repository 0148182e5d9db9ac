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
