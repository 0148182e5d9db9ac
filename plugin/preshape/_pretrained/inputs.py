"""The inputs with which a model is exported."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from .._native import Error

_BATCH, _LENGTH = 2, 16


def example_inputs(model: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Keywords for the forward, with the main input first and tensors on the meta device."""
    if given is None:
        given = _usual_inputs(model)
    if not isinstance(given, Mapping) or not any(map(torch.is_tensor, given.values())):
        raise Error(
            "preshape: `inputs` must map the forward's keywords to example tensors, as a "
            "tokenizer's result with return_tensors='pt' does"
        )
    if "labels" in given:
        raise Error(
            "preshape: leave labels out of `inputs`. The last stage returns logits, so pass the "
            "labels to schedule.step as its target"
        )
    names = sorted(given, key=lambda name: (name != model.main_input_name, name))
    inputs = {name: _on_meta(given[name]) for name in names}
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    return inputs


def _on_meta(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # An export fixes every size of 1, and neither a batch nor a number of tokens may be fixed.
    varying = 1 if value.is_floating_point() else 2
    shape = [max(size, 2) if dim < varying else size for dim, size in enumerate(value.shape)]
    return torch.empty(shape, dtype=value.dtype, device="meta")


def _usual_inputs(model: Any) -> dict[str, torch.Tensor]:
    config, name = model.config, model.main_input_name
    shape: tuple[int, ...]
    if name == "input_ids":
        shape = (_LENGTH,)
    elif name == "pixel_values" and isinstance(getattr(config, "image_size", None), int):
        shape = (getattr(config, "num_channels", 3), config.image_size, config.image_size)
    elif config.model_type == "whisper":
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    else:
        raise Error(
            f"preshape: the config does not say what a {type(model).__name__} takes; pass an "
            f'example, as in inputs={{"{name}": tensor}}'
        )
    dtype = torch.long if name == "input_ids" else model.dtype
    inputs = {name: torch.empty(_BATCH, *shape, dtype=dtype, device="meta")}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.empty(
            _BATCH, _LENGTH - 1, dtype=torch.long, device="meta"
        )
    return inputs
