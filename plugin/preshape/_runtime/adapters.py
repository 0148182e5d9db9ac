"""What differs between versions of torch.distributed.pipelining, chosen by capability."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, _backward, schedules
from torch.distributed.pipelining import stage as stages_module

from .._patches import Patches

# The methods of a stage that preshape replaces or wraps. Every supported version has them.
TRANSPORT = (
    "get_fwd_recv_ops",
    "get_fwd_send_ops",
    "get_bwd_recv_ops",
    "get_bwd_send_ops",
    "set_local_fwd_input",
    "set_local_bwd_input",
    "get_local_bwd_output",
    "_retrieve_recv_activations",
    "_retrieve_recv_grads",
)
# Whether the split backward of zero-bubble schedules copes with tensors that have no gradient.
SPLITS_AROUND_CONSTANTS = hasattr(_backward, "_autograd_grad_for_inputs")
# Whether it copes with outputs that are views, which cannot be detached in place.
SPLITS_AT_VIEWS = "_is_view" in _backward.stage_backward_input.__code__.co_names
# Shapes and dtypes of the local tensors; None where a stage has none.
Metas = list[tuple[list[int], torch.dtype]] | None


def stages_of(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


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


def initializer_name(schedule: Any) -> str:
    return "_initialize_stages" if hasattr(schedule, "_stages") else "_initialize_stage"


def mark_initialized(schedule: Any, value: bool) -> None:
    prefix = "_stages" if hasattr(schedule, "_stages") else "_stage"
    setattr(schedule, f"{prefix}_forward_initialized", value)
    setattr(schedule, f"{prefix}_backward_initialized", value and schedule._has_backward)


def refusal(stage: Any) -> str:
    for kind in type(stage).__mro__:
        if kind is PipelineStage:
            break
        for name in vars(kind).keys() & set(TRANSPORT):
            return f"its class {kind.__name__} has its own {name}"
    return ""


def _metas(items: Any) -> Metas:
    return None if items is None else [(list(item.shape), item.dtype) for item in items]


class ShapeExchangeAdapter:
    """PyTorch 2.10 and 2.11: neighbours pass meta tensors along, after a handshake."""

    sends_alone = False

    def take_over(self, stage: Any, inputs: int, patches: Patches) -> None:
        """Readies a stage that receives up to `inputs` tensors, and that PyTorch has not set up."""
        self.drop_checks(stage, patches)

    def drop_checks(self, stage: Any, patches: Patches) -> None:
        """The guard takes their place, and also tells the other ranks."""
        patches.set(stage, "_validate_fwd_input", lambda *_: None)
        patches.set(stage, "_validate_fwd_outputs", lambda *_: None)

    def prepare_groups(self, schedule: Any) -> None:
        pass

    def link_group(self, stage: Any, source: int, destination: int) -> Any:
        return stage.group

    def forward(self, stage: Any, module: Any, args: Any, kwargs: Any) -> Any:
        return module(*args, **kwargs)

    def supplied_outputs(self, stage: Any) -> Metas:
        return _metas(stage._outputs_meta)

    def probed_outputs(self, stage: Any) -> Metas:
        return _metas(stage._outputs_meta)

    def forget_probe(self, stage: Any) -> None:
        stage.inputs_meta = stage._outputs_meta = stage.grad_send_info = None


class VoteAdapter(ShapeExchangeAdapter):
    """PyTorch 2.12 to 2.14: a chained vote, then a probe in both directions."""

    sends_alone = True

    def drop_checks(self, stage: Any, patches: Patches) -> None:
        patches.set(stage, "_runtime_validate", False)

    def take_over(self, stage: Any, inputs: int, patches: Patches) -> None:
        self.drop_checks(stage, patches)
        # The backward pass reads only how many there are.
        patches.set(stage, "_stage_meta", type(stage._stage_meta)(inputs=(None,) * inputs))

    def link_group(self, stage: Any, source: int, destination: int) -> Any:
        name = "_downstream_group" if source < destination else "_upstream_group"
        return getattr(stage, name, stage.group)

    def forward(self, stage: Any, module: Any, args: Any, kwargs: Any) -> Any:
        if not getattr(stage, "_forward_contexts", None):
            return module(*args, **kwargs)
        info = stages_module.PipelineStageInfo(
            stage_index=stage.stage_index, microbatch_index=0, is_metadata_inference=True
        )
        return stage._call_with_forward_context(info, module, *args, **kwargs)

    def supplied_outputs(self, stage: Any) -> Metas:
        return _metas(stage._user_meta.outputs)

    def probed_outputs(self, stage: Any) -> Metas:
        return _metas(stage._stage_meta.outputs)

    def forget_probe(self, stage: Any) -> None:
        stage.grad_send_info = None


class AllReduceAdapter(VoteAdapter):
    """PyTorch 2.15 and later: the vote is an all-reduce, and a link may have its own group."""

    def prepare_groups(self, schedule: Any) -> None:
        stages = stages_of(schedule)
        first = stages[0]
        if first.p2p_per_edge and first.group_size > 1:
            groups, _ = schedules._build_p2p_edge_groups(
                group_of(first), first.stage_index_to_group_rank, torch.device(first.device)
            )
            for stage in stages:
                stage._p2p_edge_groups = groups

    def link_group(self, stage: Any, source: int, destination: int) -> Any:
        return stage._get_p2p_group(source, destination)


def choose() -> ShapeExchangeAdapter | None:
    """None for a version of PyTorch that no adapter knows."""
    base = schedules._PipelineSchedule
    if not all(hasattr(PipelineStage, name) for name in TRANSPORT) or not hasattr(
        schedules.PipelineScheduleSingle, "_initialize_stage"
    ):
        return None
    if hasattr(base, "_initialize_pipeline_distributed_state"):
        return AllReduceAdapter() if hasattr(PipelineStage, "_get_p2p_group") else None
    if hasattr(base, "_warmup_p2p"):
        return VoteAdapter()
    return ShapeExchangeAdapter() if hasattr(PipelineStage, "_shape_inference") else None
