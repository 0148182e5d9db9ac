"""The whole model on the meta device, and where each of its weights comes from."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import meta_device_safe_creation_ops

from .._exported.checkpoint import Checkpoint, refuse_quantised
from .._exported.fitting import own_region
from .._exported.names import listed, local
from .._exported.unfilled import mark
from .._native import Error, call
from . import job
from .source import Source


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """All parameters and buffers, a tied one under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(parameters) | dict(model.named_buffers(remove_duplicate=False))


def replace_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """It stays the same object, so ties hold. Assigning to `data` cannot leave the meta device."""
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(
        tensor, nn.Parameter(data, tensor.requires_grad) if is_parameter else data
    )


class Skeleton:
    """Each weight is either in the checkpoint, or new. Every rank initialises all new weights, from
    the same random numbers, so that shards, replicas and tied copies agree."""

    def __init__(
        self,
        source: Source,
        model_class: Any,
        ignore_mismatched_sizes: bool,
        options: dict[str, Any],
    ) -> None:
        self.source = source
        self.model = _empty_model(source, model_class, options)
        # The PeftModel around `model`, if it has adapters.
        self.adapted: Any = None
        self._names = list(self.model.state_dict())
        self.reopen()
        self.model._weight_conversions = self._checkpoint.transforms
        # For a tensor of the model, its name in the checkpoint or else its first values.
        self.stored: dict[torch.Tensor, str] = {}
        self.new: dict[torch.Tensor, torch.Tensor] = {}
        self._find_stored(ignore_mismatched_sizes)
        self._initialise_the_rest()

    def reopen(self) -> None:
        """Reads the folder's index again, since the model may have been saved over it."""
        self._checkpoint = Checkpoint(self.source.shards(), self.model, self._names)

    def set_new_values_aside(self) -> None:
        """Leaves the whole model on the meta device."""
        for tensor in set(tensors_of(self.model).values()):
            if tensor not in self.stored:
                self.new[tensor] = tensor.data
            if not tensor.is_meta:
                replace_data(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    def fill(self, tensor: torch.Tensor, target: torch.Tensor) -> None:
        """Gives `target`, or this rank's part of it, the values of the model's `tensor`."""
        if tensor in self.stored:
            self._checkpoint.read_into(self.stored[tensor], target)
        elif local(target).numel():
            local(target).detach().copy_(self.new[tensor][own_region(target)])

    def _find_stored(self, ignore_mismatched_sizes: bool) -> None:
        model, checkpoint = self.model, self._checkpoint
        names: defaultdict[torch.Tensor, list[str]] = defaultdict(list)
        state = model.state_dict(keep_vars=True)
        for name in sorted(state, key=lambda name: name in model.all_tied_weights_keys):
            names[state[name]].append(name)
        for tensor, aliases in names.items():
            held = [name for name in aliases if name in checkpoint]
            if not held or (ignore_mismatched_sizes and not checkpoint.fits(held[0], tensor)):
                continue
            self.stored[tensor] = held[0]
            # transformers does not tie weights that the checkpoint holds with different values.
            for name in held[1:]:
                if not checkpoint.are_equal(held[0], name):
                    path, _, leaf = name.rpartition(".")
                    untied = nn.Parameter(torch.empty_like(tensor), tensor.requires_grad)
                    setattr(model.get_submodule(path), leaf, untied)
                    model.all_tied_weights_keys.pop(name, None)
                    self.stored[untied] = name

        missing = [aliases[0] for tensor, aliases in names.items() if tensor not in self.stored]
        lack = f"{self.source.name} has no weights for {listed(missing)}"
        if 2 * len(missing) > len(names):
            raise Error(f"preshape: {lack}, which is most of a {type(model).__name__}")
        if missing and job.is_leader():
            call("warn", f"{lack}; they are newly initialised, and need training")

    def _initialise_the_rest(self) -> None:
        """The model's own code fills new weights, and buffers such as rotary tables. What it leaves
        out keeps the mark by which a stage refuses to run."""
        for tensor in set(tensors_of(self.model).values()):
            if tensor in self.stored:
                tensor._is_hf_initialized = True
            else:
                replace_data(tensor, mark(torch.empty_like(tensor, device="cpu")))
        for module in self.model.modules():
            vars(module).pop("_is_hf_initialized", None)
        self.model.initialize_weights()


def _empty_model(source: Source, model_class: Any, options: dict[str, Any]) -> Any:
    refuse_quantised(source.config(), source.name)
    if "quantization_config" in options:
        raise Error(
            "preshape: from_pretrained cannot quantise a model; leave out quantization_config"
        )
    options = dict(options)
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    choices = {
        name: options.pop(name)
        for name in ("attn_implementation", "experts_implementation")
        if name in options
    }
    try:
        config = _config(source, options)
        config.name_or_path = source.name
        model_class = model_class or _named_class(config, source.name)
        build = getattr(model_class, "from_config", None) or model_class._from_config
        dtype = (config.dtype or torch.float32) if dtype == "auto" else dtype
        with torch.device("meta"), meta_device_safe_creation_ops():
            model = build(config, dtype=dtype, **choices)
        if model.can_generate() and (source.folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(source.folder)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"preshape: transformers cannot build {source.name} ({job.summary(error)})"
        ) from error
    # Some models keep a few weights, such as a router's, in float32.
    for pattern, kept in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(kept)
    return model.train()


def _config(source: Source, fields: dict[str, Any]) -> Any:
    """AutoConfig takes other keywords too, such as `subfolder`, that the weights would ignore."""
    read = partial(transformers.AutoConfig.from_pretrained, source.folder, trust_remote_code=False)
    config = read()
    if unknown := [name for name in fields if not hasattr(config, name)]:
        raise Error(
            f"preshape: {unknown[0]} is no option of from_pretrained, and no field of "
            f"{type(config).__name__}"
        )
    return read(**fields) if fields else config


def _named_class(config: Any, name: str) -> Any:
    named = (config.architectures or [""])[0]
    if not hasattr(transformers, named):
        raise Error(
            f"preshape: the config of {name} names no class that transformers has; pass one, such "
            "as model_class=AutoModelForCausalLM"
        )
    return getattr(transformers, named)
