"""What differs between versions of torch.distributed.pipelining, chosen by capability."""

from __future__ import annotations

from torch.distributed.pipelining import PipelineStage, schedules

from .all_reduce import AllReduceVersion
from .shape_exchange import TRANSFER_METHODS, ShapeExchangeVersion
from .vote import VoteVersion

__all__ = ["TRANSFER_METHODS", "Version", "choose"]

Version = ShapeExchangeVersion


def choose() -> Version | None:
    """Returns None for a version of PyTorch that preshape does not know."""
    base = schedules._PipelineSchedule
    needed = (*TRANSFER_METHODS, "forward_maybe_with_nosync")
    if not all(hasattr(PipelineStage, name) for name in needed) or not hasattr(
        schedules.PipelineScheduleSingle, "_initialize_stage"
    ):
        return None
    if hasattr(base, "_initialize_pipeline_distributed_state"):
        return AllReduceVersion() if hasattr(PipelineStage, "_get_p2p_group") else None
    if hasattr(base, "_warmup_p2p"):
        return VoteVersion()
    return ShapeExchangeVersion() if hasattr(PipelineStage, "_shape_inference") else None
