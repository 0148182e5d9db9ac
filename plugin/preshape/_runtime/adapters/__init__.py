"""What differs between versions of torch.distributed.pipelining, chosen by capability."""

from __future__ import annotations

from torch.distributed.pipelining import PipelineStage, schedules

from .all_reduce import AllReduceAdapter
from .shape_exchange import CARRIED, ShapeExchangeAdapter
from .vote import VoteAdapter

Adapter = ShapeExchangeAdapter


def choose() -> Adapter | None:
    """None for a version of PyTorch that no adapter knows."""
    base = schedules._PipelineSchedule
    needed = (*CARRIED, "forward_maybe_with_nosync")
    if not all(hasattr(PipelineStage, name) for name in needed) or not hasattr(
        schedules.PipelineScheduleSingle, "_initialize_stage"
    ):
        return None
    if hasattr(base, "_initialize_pipeline_distributed_state"):
        return AllReduceAdapter() if hasattr(PipelineStage, "_get_p2p_group") else None
    if hasattr(base, "_warmup_p2p"):
        return VoteAdapter()
    return ShapeExchangeAdapter() if hasattr(PipelineStage, "_shape_inference") else None
