"""Where a schedule's stages are."""

from __future__ import annotations

import os
from typing import TypeAlias

import torch.distributed as dist
from torch.distributed.pipelining.schedules import _PipelineSchedule
from torch.distributed.pipelining.stage import PipelineStage, _PipelineStageBase

from .._native import Error

__all__ = ["PipelineStage"]

Schedule: TypeAlias = _PipelineSchedule
TorchStage: TypeAlias = _PipelineStageBase


def stages_of(schedule: Schedule) -> list[TorchStage]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def checked(schedule: object) -> Schedule:
    """For an argument that a user has passed."""
    if not isinstance(schedule, _PipelineSchedule):
        raise Error(f"preshape: expected a pipeline schedule, but got {type(schedule).__name__}")
    return schedule


def initializer_name(schedule: Schedule) -> str:
    return "_initialize_stages" if hasattr(schedule, "_initialize_stages") else "_initialize_stage"


def group_of(stage: TorchStage) -> dist.ProcessGroup:
    return stage.group if stage.group is not None else dist.group.WORLD


def has_peers(group: dist.ProcessGroup) -> bool:
    """The fake groups of `preshape warm` report the back end that the trainer asked for."""
    return dist.get_backend(group) != "fake" and not os.environ.get("PRESHAPE_REHEARSAL")


def stage_ranks(stage: TorchStage) -> list[int]:
    return [stage.stage_index_to_group_rank[index] for index in range(stage.num_stages)]


def global_rank(stage: TorchStage, index: int) -> int:
    return dist.get_global_rank(group_of(stage), stage.stage_index_to_group_rank[index])


def neighbour_ranks(stages: list[TorchStage]) -> list[int]:
    some, beside = stages[0], {each.stage_index + side for each in stages for side in (-1, 1)}
    ranks = {global_rank(some, index) for index in beside if 0 <= index < some.num_stages}
    return sorted(ranks - {dist.get_rank()})
