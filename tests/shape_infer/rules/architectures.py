"""Tiny transformers and timm models, each exported once and run at sizes that were not traced.

Archives and the results of the real runs are kept in build/architectures.
"""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import torch

from tests.shape_infer.rules.runs import real_run

# (batch, length): the first is traced. Images and audio scale the length.
SIZES = [(3, 11), (2, 7), (5, 16), (4, 29)]

TEXT = dict(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=128,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
GROUPED = dict(TEXT, num_key_value_heads=2, head_dim=8)
EXPERTS = dict(GROUPED, num_experts_per_tok=2, moe_intermediate_size=16)
BART = dict(
    vocab_size=96,
    d_model=32,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=48,
    decoder_ffn_dim=48,
    pad_token_id=0,
)
T5 = dict(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
VISION = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    image_size=32,
    patch_size=8,
)
SPEECH = dict(
    TEXT,
    conv_dim=(16, 16),
    conv_stride=(4, 2),
    conv_kernel=(8, 3),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
)

# name: (kind of input, configuration). Names that begin with "timm/" are timm's.
ARCHITECTURES = {
    "llama": ("text", GROUPED),
    "gpt2": ("text", TEXT),
    "mistral": ("text", GROUPED),
    "qwen2": ("text", GROUPED),
    "qwen3": ("text", GROUPED),
    "gemma": ("text", GROUPED),
    "gemma2": ("text", GROUPED),
    "phi": ("text", TEXT),
    "phi3": ("text", TEXT),
    "gpt_neox": ("text", TEXT),
    "gptj": ("text", dict(TEXT, rotary_dim=4)),
    "opt": ("text", dict(TEXT, ffn_dim=48, word_embed_proj_dim=32)),
    "bloom": ("text", TEXT),
    "falcon": ("text", TEXT),
    "olmo2": ("text", GROUPED),
    "starcoder2": ("text", GROUPED),
    "cohere": ("text", GROUPED),
    "bert": ("text", TEXT),
    "roberta": ("text", TEXT),
    "distilbert": ("text", dict(TEXT, hidden_dim=48)),
    "electra": ("text", dict(TEXT, embedding_size=16)),
    "deberta-v2": ("text", TEXT),
    "mpnet": ("text", TEXT),
    "modernbert": ("text", dict(TEXT, cls_token_id=1, sep_token_id=2)),
    "t5": ("pair", T5),
    "bart": ("pair", BART),
    "pegasus": ("pair", BART),
    "mixtral": ("text", dict(EXPERTS, num_local_experts=4)),
    "qwen3_moe": ("text", dict(EXPERTS, num_experts=4)),
    "olmoe": ("text", dict(EXPERTS, num_experts=4)),
    "mamba": ("fixed text", dict(TEXT, state_size=4)),
    "mamba2": (
        "fixed text",
        dict(TEXT, state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=4),
    ),
    "vit": ("fixed image", VISION),
    "dinov2": ("fixed image", VISION),
    "swin": (
        "fixed image",
        dict(
            image_size=32, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
        ),
    ),
    "convnext": ("image", dict(hidden_sizes=[8, 16], depths=[1, 1], num_stages=2)),
    "wav2vec2": ("audio", SPEECH),
    "hubert": ("audio", SPEECH),
    "whisper": (
        "spectrogram",
        dict(BART, num_mel_bins=8, max_source_positions=16, max_target_positions=64),
    ),
    "clip": ("text and image", dict(text_config=TEXT, vision_config=VISION, projection_dim=16)),
    "siglip": ("text and image", dict(text_config=TEXT, vision_config=VISION)),
    "timm/test_resnet": ("image", {}),
    "timm/test_efficientnet": ("image", {}),
    "timm/test_byobnet": ("image", {}),
    "timm/test_nfnet": ("image", {}),
    "timm/mobilenetv3_small_050": ("image", {}),
    "timm/test_vit": ("fixed image", dict(img_size=32, depth=2)),
}


def make_inputs(kind, batch, length):
    """The model's arguments by name, and the dimensions of each that vary."""

    def tokens(count):
        return torch.randint(3, 96, (batch, count))

    small = torch.randn(batch, 3, 32, 32), [0]
    large = torch.randn(batch, 3, 96 + 4 * length, 100 + 3 * length), [0, 2, 3]
    text = tokens(length), [0, 1]
    target = tokens(length + 2), [0, 1]
    return {
        "text": {"input_ids": text},
        # Recurrences are unrolled by the tracer, so their length is fixed.
        "fixed text": {"input_ids": (tokens(6), [0])},
        "pair": {"input_ids": text, "decoder_input_ids": target},
        "image": {"pixel_values": large},
        "fixed image": {"pixel_values": small},
        "audio": {"input_values": (torch.randn(batch, 200 + 13 * length), [0, 1])},
        "spectrogram": {
            "input_features": (torch.randn(batch, 8, 32), [0]),
            "decoder_input_ids": target,
        },
        "text and image": {"input_ids": text, "pixel_values": small},
    }[kind]


class Positional(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs):
        if not hasattr(self.model, "config"):
            return self.model(*inputs)
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def build(name):
    kind, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(name.removeprefix("timm/"), **settings).train()
    else:
        import transformers

        config = transformers.AutoConfig.for_model(name, **settings)
        config.use_cache = False
        # Training mode draws layer-drop decisions in Python, which cannot be traced.
        model = transformers.AutoModel.from_config(config).eval()
        if "num_experts_per_tok" in settings:
            model.bfloat16()  # The tracer's grouped matmul takes nothing else.
    return Positional(model, list(make_inputs(kind, 2, 2)))


def blocks(model, program):
    """The members of the outermost module lists, in the order of their first call."""
    lists = torch.nn.ModuleList | torch.nn.Sequential
    members = {
        f"{name}.{child}"
        for name, module in model.named_modules()
        if isinstance(module, lists) and ".parametrizations." not in name
        for child, _ in module.named_children()
    }
    found = {}
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    for index, node in enumerate(calls):
        stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        found.setdefault(next((path for path in stack if path in members), None), index)
    # A block that comes first has nothing before it to be cut from.
    return [path for path in list(found)[1:] if path is not None]


def prepare(name):
    """Returns the archive's path, and the blocks and the real runs."""
    packages = [version(package) for package in ("torch", "transformers", "timm")]
    key = hashlib.sha256(repr([packages, SIZES, ARCHITECTURES[name]]).encode()).hexdigest()[:12]
    folder = Path(__file__).parents[3] / "build/architectures" / f"{name.replace('/', '-')}-{key}"
    archive, record = folder / "model.pt2", folder / "runs.json"
    if not record.exists():
        model, kind = build(name), ARCHITECTURES[name][0]
        traced, *others = [list(make_inputs(kind, *size).values()) for size in SIZES]
        dynamic = tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for _, dims in traced)
        example = tuple(tensor for tensor, _ in traced)
        program = torch.export.export(model, example, dynamic_shapes=(dynamic,))
        folder.mkdir(parents=True, exist_ok=True)
        torch.export.save(program, archive)
        runs = [
            {
                "inputs": [list(tensor.shape) for tensor, _ in inputs],
                "tensors": real_run(program, [tensor for tensor, _ in inputs]),
            }
            for inputs in others
        ]
        record.write_text(json.dumps({"blocks": blocks(model, program), "runs": runs}))
    return archive, json.loads(record.read_text())
