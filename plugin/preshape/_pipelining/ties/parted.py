"""Warns of an embedding that a transformers config ties to the head, and a split has untied."""

from __future__ import annotations

import sys

import torch.distributed as dist
from torch import nn

from ..._exported.names import BY_HAND, plain_name
from ..._native import call
from ..topology import TorchStage


def warn_of_parted_tie(stages: list[TorchStage]) -> None:
    """Takes a rank's PipelineStages. Only the last stage of rank 0's pipeline speaks."""
    last = next((stage for stage in stages if stage.is_last and not stage.is_first), None)
    if "transformers" not in sys.modules or last is None or not isinstance(last.submod, nn.Module):
        return
    if last.group is not None and 0 not in dist.get_process_group_ranks(last.group):
        return
    modules = dict(last.submod.named_modules())
    if BY_HAND in vars(last) or any(
        vars(module).get("_preshape_tied") for module in modules.values()
    ):
        return
    configs = [vars(module).get("config") for module in modules.values()]
    sizes = {
        getattr(config, "vocab_size", None)
        for config in configs
        if type(config).__name__.endswith("Config")
        and getattr(config, "tie_word_embeddings", False)
    }
    # Under a V schedule the first stage is on this rank too, and may hold the very same tensor.
    shared = {id(each) for stage in stages if stage.is_first for each in stage.submod.parameters()}
    for name, module in reversed(modules.items()):
        if isinstance(module, nn.Linear) and module.out_features in sizes:
            weight = module._parameters.get("weight")
            if weight is not None and weight.requires_grad and id(weight) not in shared:
                head = f"{plain_name(name)}.weight"
                call(
                    "warn",
                    f"the model's config ties {head} to the embedding, but they are on different "
                    "stages. Unless the trainer sums their gradients, they will drift apart. "
                    "To tie them, call "
                    f'preshape.tie_weights(schedule, "<the embedding\'s weight>", "{head}") '
                    "on every rank",
                )
            return
