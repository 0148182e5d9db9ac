"""Sets up a lazy back end's connections on all ranks at once, instead of link after link."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .._native import call
from .adapters import Adapter
from .links import Links
from .topology import global_rank, group_of, links_of, stage_ranks


def is_needed(stage: Any) -> bool:
    """Gloo connects every pair when the group is made."""
    return torch.device(stage.device).type != "cpu" and stage.group_size > 1


def connect(stages: list[Any], adapter: Adapter, links: Links) -> None:
    if is_needed(stages[0]):
        # The control links can name a rank that is absent, which the back end's errors do not.
        links.exchange(None)
        # Every rank must join the first call on the group's communicator.
        dist.all_reduce(_token(stages[0]), group=group_of(stages[0]))
    adapter.prepare_groups(stages)
    if is_needed(stages[0]):
        _use_each_link(stages, adapter)


def _token(stage: Any) -> torch.Tensor:
    # NCCL does not check types or sizes, so every such message has the same.
    return torch.zeros(1, dtype=torch.int32, device=stage.device)


def _use_each_link(stages: list[Any], adapter: Adapter) -> None:
    ranks = stage_ranks(stages[0])
    order = call("connection_order", ranks, stages[0].group_rank)
    for peer, sends in zip(order[::2], order[1::2], strict=True):
        function, by_group = dist.isend if sends else dist.irecv, {}
        for stage, other in links_of(stages):
            if ranks[other] == peer:
                ends = (stage.stage_index, other) if sends else (other, stage.stage_index)
                group = adapter.link_group(stage, *ends)
                operation = dist.P2POp(function, _token(stage), global_rank(stage, other), group)
                by_group[operation.group.group_name] = operation
        for _, operation in sorted(by_group.items()):
            # A batch uses the group's communicator, and a lone transfer one of two ranks.
            for work in dist.batch_isend_irecv([operation]):
                work.wait()
            if adapter.sends_alone:
                function(operation.tensor, operation.peer, operation.group).wait()
