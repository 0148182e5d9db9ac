"""PyTorch 2.15 and later: the vote is an all-reduce, and a link may have its own group."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.distributed.pipelining import schedules

from ..topology import TorchStage, group_of
from .vote import VoteVersion


class AllReduceVersion(VoteVersion):
    def make_link_groups(self, stages: list[TorchStage]) -> None:
        first = stages[0]
        if first.p2p_per_edge and first.group_size > 1:
            groups, _ = schedules._build_p2p_edge_groups(
                group_of(first), first.stage_index_to_group_rank, torch.device(first.device)
            )
            for stage in stages:
                stage._p2p_edge_groups = groups

    def link_group(
        self, stage: TorchStage, source: int, destination: int
    ) -> dist.ProcessGroup | None:
        return stage._get_p2p_group(source, destination)
