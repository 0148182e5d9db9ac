"""Where a schedule's stages are."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist


def stages_of(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def initializer_name(schedule: Any) -> str:
    return "_initialize_stages" if hasattr(schedule, "_initialize_stages") else "_initialize_stage"


def initialized_flags(schedule: Any) -> tuple[str, str]:
    """The attributes that say whether PyTorch has probed the forward, and the backward."""
    prefix = "_stages" if hasattr(schedule, "_stages") else "_stage"
    return f"{prefix}_forward_initialized", f"{prefix}_backward_initialized"


def group_of(stage: Any) -> dist.ProcessGroup:
    return stage.group if stage.group is not None else dist.group.WORLD


def stage_ranks(stage: Any) -> list[int]:
    return [stage.stage_index_to_group_rank[index] for index in range(stage.num_stages)]


def links_of(stages: list[Any]) -> list[tuple[Any, int]]:
    """Each local stage, with the index of each of its neighbours that is on another rank."""
    ranks = stage_ranks(stages[0])
    return [
        (stage, other)
        for stage in stages
        for other in (stage.stage_index - 1, stage.stage_index + 1)
        if 0 <= other < len(ranks) and ranks[other] != stage.group_rank
    ]


def global_rank(stage: Any, index: int) -> int:
    return dist.get_global_rank(group_of(stage), stage.stage_index_to_group_rank[index])


def neighbour_ranks(stages: list[Any]) -> list[int]:
    return sorted({global_rank(stage, other) for stage, other in links_of(stages)})
