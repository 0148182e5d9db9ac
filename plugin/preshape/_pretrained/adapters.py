"""Has PEFT add and initialise its adapters, on a model whose weights have not been read."""

from __future__ import annotations

import copy
from importlib.util import find_spec
from typing import Any

import torch

from .._native import Error
from .job import summary
from .skeleton import Skeleton, replace_data, tensors_of

# The kinds of LoRA initialisation that do not look at the pretrained weights.
_INDEPENDENT = (True, False, "gaussian", "orthogonal")


def add_adapters(skeleton: Skeleton, config: Any) -> None:
    if find_spec("peft") is None:
        raise Error("preshape: peft_config needs the package peft, which is not installed")
    import peft

    if not isinstance(config, peft.PeftConfig):
        kind = type(config).__name__
        raise Error(f"preshape: peft_config must be a config such as LoraConfig, but is a {kind}")
    if config.is_prompt_learning:
        raise Error(f"preshape: {type(config).__name__} learns a prompt, which stages cannot do")
    if config.peft_type == "XLORA" or getattr(config, "alora_invocation_tokens", None):
        raise Error(
            "preshape: aLoRA and X-LoRA choose their adapters in PeftModel's own forward, which "
            "stages do not run"
        )
    if getattr(config, "use_dora", False):
        raise _needs_weights("use_dora=True")
    if (method := getattr(config, "init_lora_weights", True)) not in _INDEPENDENT:
        raise _needs_weights(f"init_lora_weights={method!r}")

    # PEFT moves an adapter to its layer's device, and on the meta device it would lose its values.
    # So each pretrained weight becomes one NaN on the CPU, which shows in all that is made from it.
    for tensor in skeleton.stored:
        value = torch.nan if tensor.is_floating_point() else 0
        replace_data(tensor, torch.full((), value, dtype=tensor.dtype).expand(tensor.shape))
    before = set(tensors_of(skeleton.model).values())
    try:
        skeleton.adapted = peft.get_peft_model(skeleton.model, copy.deepcopy(config))
    except Exception as error:
        raise Error(f"preshape: PEFT cannot add the adapters ({summary(error)})") from error
    tensors = tensors_of(skeleton.model)
    for name, tensor in tensors.items():
        if tensor in before:
            continue
        original = tensors.get(name.replace(".modules_to_save.default.", ".original_module."))
        if original in skeleton.stored:
            skeleton.stored[tensor] = skeleton.stored[original]
        elif tensor.isnan().any():
            raise _needs_weights(name)


def adapter_tensors(skeleton: Skeleton) -> set[torch.Tensor]:
    """The model's tensors that belong in a PEFT folder."""
    import peft

    state = skeleton.adapted.state_dict(keep_vars=True)
    saved = peft.get_peft_model_state_dict(skeleton.adapted, state, save_embedding_layers=False)
    return set(saved.values())


def _needs_weights(what: str) -> Error:
    return Error(
        f"preshape: PEFT computes the first values for {what} from the pretrained weights, which "
        "no rank holds when the adapters are made; choose an initialisation that does not"
    )
