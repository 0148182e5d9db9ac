"""Connects a lazy back end on all ranks at once, instead of link after link."""

from __future__ import annotations

import torch
import torch.distributed as dist

from .._native import call
from .host import Host
from .links import Links


def is_needed(host: Host) -> bool:
    """Gloo connects every pair of ranks when the group is made."""
    return host.stages[0].device.type != "cpu" and host.group.size() > 1


def connect(host: Host, links: Links) -> None:
    if is_needed(host):
        # The control links can name a rank that is absent, which the back end's errors do not.
        links.exchange(None)
        # Every rank must join the first call on the group's communicator.
        dist.all_reduce(_token(host), group=host.group)
    host.make_link_groups()
    if is_needed(host):
        _use_each_link(host)


def _token(host: Host) -> torch.Tensor:
    # NCCL does not check types or sizes, so every such message has the same.
    return torch.zeros(1, dtype=torch.int32, device=host.stages[0].device)


def _use_each_link(host: Host) -> None:
    ranks = host.stage_ranks()
    pairs = [(each.index, each.index + side) for each in host.stages for side in (-1, 1)]
    order = call("connection_order", ranks, ranks[host.stages[0].index])
    for rank, sends in zip(order[::2], order[1::2], strict=True):
        function, by_group = dist.isend if sends else dist.irecv, {}
        for own, other in pairs:
            if 0 <= other < len(ranks) and ranks[other] == rank:
                group = host.link_group(own, other) if sends else host.link_group(other, own)
                peer = dist.get_global_rank(host.group, rank)
                operation = dist.P2POp(function, _token(host), peer, group)
                by_group[operation.group.group_name] = operation
        for _, operation in sorted(by_group.items()):
            # A batch uses the group's communicator, and a lone transfer one of two ranks.
            for work in dist.batch_isend_irecv([operation]):
                work.wait()
            if host.sends_alone:
                function(operation.tensor, operation.peer, operation.group).wait()
