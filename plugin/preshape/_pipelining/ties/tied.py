"""Sums the gradients of parameters that `stage_module` or `tie_weights` tied across stages.

It works whether or not preshape handles the schedule's start-up: without it they would drift apart.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..._core.links import Links
from ..._exported.names import BY_HAND, local
from ..._live.key import modules_of
from ..._live.parallel import gradients_set_aside, sharded_parameters
from ..._native import Error
from ..._patches import Patches
from ..._tensors import dense
from .. import hooks, overrides, topology
from ..topology import Schedule, TorchStage


@dataclass
class Tie:
    name: str
    ranks: list[int]
    # This rank's copies: stages on one rank usually share one tensor.
    parameters: dict[int, torch.Tensor] = field(default_factory=dict)


def install(schedule: Schedule | None = None) -> None:
    """For every schedule from now on, and for `schedule`, which exists already."""
    hooks.listen(_watch)
    if schedule is not None:
        _watch(schedule)


def _watch(schedule: Schedule) -> None:
    if "_preshape_tied" not in vars(schedule):
        # For each tie, whether its copies here were trainable when its ranks last compared them.
        schedule._preshape_tied = {}
        overrides.wrap(schedule, "step", _step)


def trained_parameter(module: nn.Module, name: str, modules: list[nn.Module]) -> torch.Tensor:
    """The tensor that the optimizer holds, even while FSDP has gathered it. `modules` are all of
    the stage's."""
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    record = sharded_parameters(modules).get((id(owner), leaf))
    return getattr(owner, leaf) if record is None else record.sharded_param


def ties_of(stages: list[TorchStage]) -> list[Tie]:
    """The ties in which these stages take part, in the same order on every rank."""
    ties: dict[tuple[tuple[int, ...], int], Tie] = {}
    for stage in stages:
        modules = modules_of(stage.submod)
        exported = [
            (module, [name], users)
            for module in modules
            for name, users in vars(module).get("_preshape_tied", ())
        ]
        seen: list[tuple[int, ...]] = []
        for module, names, users in [*exported, *vars(stage).get(BY_HAND, ())]:
            ranks = sorted({topology.global_rank(stage, index) for index in users})
            tie = ties.setdefault((tuple(users), seen.count(tuple(users))), Tie(names[0], ranks))
            seen.append(tuple(users))
            for name in names:
                parameter = trained_parameter(module, name, modules)
                tie.parameters[id(parameter)] = parameter
    return [ties[key] for key in sorted(ties)]


def _is_trained(tie: Tie, schedule: Schedule) -> bool:
    """A rank whose copy is frozen would leave the others waiting for its gradient."""
    flags = [parameter.requires_grad for parameter in tie.parameters.values()]
    group = topology.group_of(topology.stages_of(schedule)[0])
    if schedule._preshape_tied.get(tie.name) != flags and topology.has_peers(group):
        everyone = Links.of(group, tie.ranks).exchange(flags)
        if len({flag for theirs in everyone for flag in theirs}) > 1:
            raise Error(
                f"preshape: the tied parameter {tie.name} is frozen on some of ranks {tie.ranks} "
                "and trained on others; freeze it on all or on none"
            )
        schedule._preshape_tied[tie.name] = flags
    return all(flags)


def _step(schedule: Schedule, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    stages = topology.stages_of(schedule)
    ties = [tie for tie in ties_of(stages) if schedule._has_backward and _is_trained(tie, schedule)]
    if not ties:
        return step(*args, **kwargs)
    parameters = [parameter for tie in ties for parameter in tie.parameters.values()]
    divisors = [1]

    def scale_others(scale: Callable[[int], None], divisor: int) -> None:
        divisors[0] = divisor
        with gradients_set_aside(parameters):
            scale(divisor)

    # Gradients from earlier steps have been summed already, so only this step's are exchanged.
    with gradients_set_aside(parameters), Patches() as patches:
        for stage in stages:
            patches.set(stage, "scale_grads", partial(scale_others, stage.scale_grads))
        result = step(*args, **kwargs)
        totals = [_sum(tie, stages[0]) for tie in ties]
    for tie, total in zip(ties, totals, strict=True):
        for parameter in tie.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad).add_(total).div_(divisors[0])
    return result


def _sum(tie: Tie, stage: TorchStage) -> torch.Tensor:
    own = [
        dense(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        for parameter in tie.parameters.values()
    ]
    mine = sum(own[1:], own[0])
    ranks = tie.ranks
    parts = {rank: mine if rank == dist.get_rank() else torch.empty_like(mine) for rank in ranks}
    operations = [
        dist.P2POp(function, tensor, rank, stage.group)
        for rank in ranks
        if rank != dist.get_rank()
        for function, tensor in ((dist.isend, mine), (dist.irecv, parts[rank]))
    ]
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
    # Every rank adds in the same order, so the copies stay equal to the last bit.
    return sum((parts[rank] for rank in ranks[1:]), parts[ranks[0]])
