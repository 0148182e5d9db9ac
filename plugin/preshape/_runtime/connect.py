"""Sets up a lazy back end's connections on all ranks at once, instead of link after link."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .._native import call
from .adapters import ShapeExchangeAdapter, group_of, links_of, stage_ranks
from .transport import transfer


def is_needed(stage: Any) -> bool:
    """Gloo connects every pair when the group is made."""
    return torch.device(stage.device).type != "cpu" and stage.group_size > 1


def connect(stages: list[Any], adapter: ShapeExchangeAdapter) -> None:
    group, ranks = group_of(stages[0]), stage_ranks(stages[0])

    def token() -> torch.Tensor:
        # NCCL does not check types or sizes, so every control message has the same.
        return torch.zeros(1, dtype=torch.int32, device=stages[0].device)

    # Every rank must join the first call on the group's communicator.
    dist.all_reduce(token(), group=group)
    order = call("links", ranks, stages[0].group_rank)
    for peer, sends in zip(order[::2], order[1::2], strict=True):
        function = dist.isend if sends else dist.irecv
        operations = [
            transfer(stage, adapter, function, token(), other)
            for stage, other in links_of(stages)
            if ranks[other] == peer
        ]
        by_group = {operation.group.group_name: operation for operation in operations}
        for _, operation in sorted(by_group.items()):
            # A batch uses the group's communicator, and a lone transfer one of two ranks.
            for work in dist.batch_isend_irecv([operation]):
                work.wait()
            if adapter.sends_alone:
                function(operation.tensor, operation.peer, operation.group).wait()
