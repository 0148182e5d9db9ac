"""PyTorch 2.15 and later: the vote is an all-reduce, and a link may have its own group."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.pipelining import schedules

from ..topology import group_of
from .vote import VoteAdapter


class AllReduceAdapter(VoteAdapter):
    def prepare_groups(self, stages: list[Any]) -> None:
        first = stages[0]
        if first.p2p_per_edge and first.group_size > 1:
            groups, _ = schedules._build_p2p_edge_groups(
                group_of(first), first.stage_index_to_group_rank, torch.device(first.device)
            )
            for stage in stages:
                stage._p2p_edge_groups = groups

    def link_group(self, stage: Any, source: int, destination: int) -> Any:
        return stage._get_p2p_group(source, destination)
