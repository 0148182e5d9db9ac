"""Gradient clipping for a model that is spread over stages and shards."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from ..._exported.names import reshard
from ..._native import Error
from ..topology import Schedule, checked, group_of, stages_of
from .tied import ties_of


@torch.no_grad()
def clip_grad_norm_(schedule: Schedule, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Clips the gradients of a schedule's whole model, and returns their norm before clipping.

    Call it on every rank, after `step`. It gives what `torch.nn.utils.clip_grad_norm_` gives in one
    process: the norm covers all stages and shards, and a tied weight counts once.
    """
    stages, norm_type = stages_of(checked(schedule)), float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise Error(
            "preshape: clip_grad_norm_ needs max_norm >= 0 and norm_type > 0, but got "
            f"{max_norm} and {norm_type}"
        )
    # Every copy of a tied weight has the whole gradient, so only its first rank's first one counts.
    repeated = {
        key
        for tie in ties_of(stages)
        for key in list(tie.parameters)[int(tie.ranks[0] == dist.get_rank()) :]
    }
    # PyTorch's functions take DTensors of one layout at a time.
    layouts: defaultdict[Any, dict[int, torch.Tensor]] = defaultdict(dict)
    for stage in stages:
        reshard(stage.submod)
        for parameter in stage.submod.parameters():
            if isinstance(grad := parameter.grad, DTensor):
                layouts[grad.device_mesh, grad.placements][id(parameter)] = parameter
            elif grad is not None:
                layouts[None, ()][id(parameter)] = parameter

    norms = [torch.zeros((), dtype=torch.float32, device=stages[0].device)]
    for (mesh, placements), parameters in layouts.items():
        parts = [_part(each.grad) for key, each in parameters.items() if key not in repeated]
        # A weight with fewer rows than ranks has empty shards, which have no largest element.
        norm = get_total_norm([part for part in parts if part.numel()], norm_type).to(norms[0])
        for dim, placement in enumerate(placements):
            if not (placement.is_replicate() or placement.is_partial()):
                norm = _combined(norm, mesh.get_group(dim), norm_type)
        norms.append(norm)
    own = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    total = _combined(own, group_of(stages[0]), norm_type)
    for parameters in layouts.values() if math.isfinite(max_norm) else ():
        clip_grads_with_norm_(parameters.values(), max_norm, total)
    return total


def _part(grad: torch.Tensor) -> torch.Tensor:
    """This rank's elements of a gradient, with any sum over ranks that is pending done."""
    if not isinstance(grad, DTensor):
        return grad
    placements = [Replicate() if each.is_partial() else each for each in grad.placements]
    return grad.redistribute(placements=placements).to_local()


def _combined(norm: torch.Tensor, group: dist.ProcessGroup, norm_type: float) -> torch.Tensor:
    everyone = [norm.new_zeros(1) for _ in range(group.size())]
    dist.all_gather(everyone, norm.view(1), group=group)
    return torch.linalg.vector_norm(torch.cat(everyone), norm_type)
