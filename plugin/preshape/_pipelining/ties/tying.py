"""Ties parameters across the stages of a model that was split by hand."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..._core.links import Links
from ..._exported.names import BY_HAND, local, plain_name
from ..._live.key import modules_of
from ..._native import Error
from ..._tensors import dense
from .. import topology
from ..topology import Schedule
from .tied import install, ties_of, trained_parameter


def tie_weights(schedule: Schedule, *names: str) -> None:
    """Makes the parameters with these names one weight, on whichever stages have them.

    Call it on every rank, with the same names. All copies take the values of the first name, and
    each `step` then sums their gradients, so that equal optimizers keep them equal.
    """
    stages = topology.stages_of(topology.checked(schedule))
    if not names or not all(isinstance(name, str) for name in names):
        raise Error(
            "preshape: tie_weights takes the parameters' names, as in "
            'tie_weights(schedule, "model.embed_tokens.weight", "lm_head.weight")'
        )
    group = topology.group_of(stages[0])
    if not topology.has_peers(group):
        # A rehearsal has no other stage to exchange with, and notes only that the call was made.
        for stage in stages:
            vars(stage).setdefault(BY_HAND, [])
        return
    paths = {stage.stage_index: _paths(stage.submod, names) for stage in stages}
    copies = {
        (stage.stage_index, name): trained_parameter(stage.submod, path, modules_of(stage.submod))
        for stage in stages
        for name, path in paths[stage.stage_index].items()
    }
    tied = {key for tie in ties_of(stages) for key in tie.parameters}
    own = [
        {"stage": index, "name": name, "layout": _layout(each), "tied": id(each) in tied}
        for (index, name), each in copies.items()
    ]
    everyone = Links.of(group).exchange({"names": names, "copies": own})
    holders = _checked(everyone)

    users = sorted({each["stage"] for each in holders})
    ranks = sorted({topology.global_rank(stages[0], index) for index in users})
    source = topology.global_rank(stages[0], holders[0]["stage"])
    if copies:
        first = copies.get((holders[0]["stage"], names[0]), next(iter(copies.values())))
        values = _values_from(source, ranks, first, group)
        for parameter in copies.values():
            local(parameter).detach().copy_(values)
    for stage in stages:
        if found := list(paths[stage.stage_index].values()):
            vars(stage).setdefault(BY_HAND, []).append((stage.submod, found, users))
    install(schedule)


def _paths(module: nn.Module, names: tuple[str, ...]) -> dict[str, str]:
    """For each of the names that the module has, its full name under any wrappers."""
    prefix = "module." if isinstance(module, nn.parallel.DistributedDataParallel) else ""
    return {
        name: path
        for path, _ in module.named_parameters(remove_duplicate=False)
        for name in names
        if name in (path, plain_name(path).removeprefix(prefix))
    }


def _layout(parameter: torch.Tensor) -> str:
    text = f"{list(parameter.shape)} of {parameter.dtype}"
    if placements := getattr(parameter, "placements", None):
        text += f" with the placements {placements} over {parameter.device_mesh.shape} ranks"
    return text + (" on the meta device" if parameter.is_meta else "")


def _checked(everyone: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """All copies, beginning with that which gives the values. Every rank raises the same error."""
    names = everyone[0]["names"]
    for rank in everyone:
        if rank["names"] != names:
            raise Error(
                f"preshape: tie_weights was given {names} on one rank and {rank['names']} on "
                "another; give all the names on every rank"
            )
    holders = [each for rank in everyone for each in rank["copies"]]
    holders.sort(key=lambda each: (names.index(each["name"]), each["stage"]))
    for name in names:
        if not any(each["name"] == name for each in holders):
            raise Error(f"preshape: cannot tie {name}: no stage has a parameter of that name")
    first = holders[0]
    if len(holders) == 1:
        raise Error(
            f"preshape: cannot tie {names[0]} to nothing: only stage {first['stage']} has it"
        )
    for each in holders:
        start = f"preshape: cannot tie {each['name']} of stage {each['stage']}: it is"
        if each["tied"]:
            raise Error(f"{start} tied already; give all the names of a weight in one call")
        if each["layout"].endswith("meta device"):
            raise Error(f"{start} on the meta device; give it its values first")
        if each["layout"] != first["layout"]:
            raise Error(f"{start} {each['layout']}, but {first['name']} is {first['layout']}")
    return holders


def _values_from(
    source: int, ranks: list[int], parameter: torch.Tensor, group: Any
) -> torch.Tensor:
    values = dense(parameter)
    if dist.get_rank() == source:
        for rank in ranks:
            if rank != source:
                dist.send(values, rank, group)
    else:
        dist.recv(values, source, group)
    return values
