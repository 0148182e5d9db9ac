"""Builds one stage from the export, and fills it from the skeleton."""

from __future__ import annotations

import json
from dataclasses import dataclass

import torch
from torch import nn
from transformers.utils.logging import tqdm

from .._exported.names import listed, plain_name, reshard
from .._exported.stage import assemble
from .._native import Error, call
from .._pipelining.topology import PipelineStage
from . import job
from .export import Export
from .placement import Placement, Wrap
from .skeleton import Skeleton, tensors_of


@dataclass
class LocalStage:
    stage: PipelineStage
    # The stage's module, without any wrapper around it.
    module: nn.Module
    # The skeleton's tensor for each of the stage's names.
    origins: dict[str, torch.Tensor]

    def current(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs of a tensor of the skeleton and the stage's own, which may be sharded."""
        reshard(self.stage.submod)
        own = {plain_name(name): each for name, each in tensors_of(self.module).items()}
        if lost := [name for name in self.origins if name not in own]:
            raise Error(f"preshape: a wrapper has renamed or removed the weight {listed(lost)}")
        return [(tensor, own[name]) for name, tensor in self.origins.items()]

    def added(self) -> list[str]:
        """The trainable parameters that the trainer has added to those of the model."""
        known = {tensor for _, tensor in self.current()}
        named = self.stage.submod.named_parameters()
        return [plain_name(name) for name, p in named if p.requires_grad and p not in known]

    def load(self, skeleton: Skeleton, device: torch.device) -> None:
        # Unlike to_empty, this keeps the values of weights that a wrapper has added.
        self.stage.submod._apply(
            lambda each: torch.empty_like(each, device=device) if each.is_meta else each.to(device)
        )
        title = f"Loading stage {self.stage.stage_index}"
        for tensor, target in tqdm(self.current(), desc=title, disable=not job.is_leader()):
            skeleton.fill(tensor, target)


def build_stage(
    skeleton: Skeleton, export: Export, index: int, placement: Placement, *wraps: Wrap | None
) -> LocalStage:
    listing = json.loads(call("program_stage", export.program, export.plan.to_json(), index))
    known, origins, tensors = tensors_of(skeleton.model), {}, []
    for weight in listing["weights"]:
        name, dtype = weight["traced_name"], getattr(torch, weight["dtype"])
        if name in export.literals:
            tensors.append(torch.tensor(export.literals[name], dtype=dtype).view(weight["shape"]))
            continue
        empty = torch.empty(weight["shape"], dtype=dtype, device="meta")
        tensors.append(
            nn.Parameter(empty, weight["requires_grad"]) if weight["parameter"] else empty
        )
        if name in known:
            origins[weight["name"]] = known[name]
    count = export.plan.num_stages
    module = assemble(listing, tensors, None, index, count)
    wrapped = placement.wrapped(module, *wraps)
    stage = PipelineStage(wrapped, index, count, placement.device, group=placement.group)
    return LocalStage(stage, module, origins)
