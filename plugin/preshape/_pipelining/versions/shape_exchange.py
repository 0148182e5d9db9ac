"""PyTorch 2.10 and 2.11: neighbours pass meta tensors along, after a handshake."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, _backward

from ..._tensors import DTYPES, TensorType
from .. import traced
from ..topology import Schedule, TorchStage

# The name of an action, its stage and its microbatch.
TableAction = tuple[str, int, int]

# The methods of a stage that move tensors, which preshape replaces. Every version has them.
TRANSFER_METHODS = (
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


def types_of(metas: Any) -> list[TensorType] | None:
    """PyTorch's own record of some tensors, unless one is a DTensor or has no type in a plan."""
    if metas is None or any(
        hasattr(meta, "placements") or getattr(meta, "dtype", None) not in DTYPES for meta in metas
    ):
        return None
    return [TensorType(meta.shape, meta.dtype, meta.requires_grad) for meta in metas]


def _nothing(*_: Any) -> None:
    pass


class ShapeExchangeVersion:
    # _core/host.py explains these two.
    sends_alone = probes_backward = False
    # Whether PyTorch probes at each switch between training and evaluation.
    probes_again = False
    # The methods of a stage that run the probe, the forward's first.
    probe_methods: tuple[str, ...] = ("_shape_inference",)

    def __init__(self) -> None:
        self._splits_at_views = "_is_view" in _backward.stage_backward_input.__code__.co_names

    def obstacle(self, stage: TorchStage) -> str:
        """Why preshape cannot move this stage's tensors."""
        if not isinstance(stage, PipelineStage) and not traced.is_traced(stage):
            return f"stage {stage.stage_index} is no PipelineStage, but a {type(stage).__name__}"
        for kind in type(stage).__mro__:
            if kind.__module__ == PipelineStage.__module__:
                break
            for name in sorted(vars(kind).keys() & set(TRANSFER_METHODS)):
                return f"the class {kind.__name__} of stage {stage.stage_index} has its own {name}"
        return traced.obstacle(stage) if traced.is_traced(stage) else ""

    def unprobed_fields(self, stage: TorchStage) -> dict[str, Any]:
        """The attributes with which a stage runs although PyTorch has not set it up."""
        return {"_validate_fwd_input": _nothing, "_validate_fwd_outputs": _nothing}

    def make_link_groups(self, stages: list[TorchStage]) -> None:
        pass

    def link_group(
        self, stage: TorchStage, source: int, destination: int
    ) -> dist.ProcessGroup | None:
        return stage.group

    def meshes(self, stage: TorchStage, names: tuple[str, ...]) -> Iterator[DeviceMesh | None]:
        yield from ()

    def action_table(self, schedule: Schedule) -> dict[int, list[TableAction]]:
        """Each rank's actions in order. It is empty for a schedule that has no table."""
        table = (
            getattr(schedule, "pipeline_order_with_comms", None)
            or getattr(schedule, "pipeline_order", None)
            or {}
        )
        return {
            rank: [
                (part.computation_type.name, part.stage_index, part.microbatch_index)
                for action in filter(None, order)
                for part in action.sub_actions or (action,)
            ]
            for rank, order in table.items()
        }

    def outputs_to_send(self, stage: TorchStage, microbatch: int) -> Sequence[torch.Tensor]:
        """Newer versions free the outputs once they have been told that those are being sent."""
        if not hasattr(stage, "_forward_chunk_states"):
            return stage.fwd_cache[microbatch][0]
        state = stage._forward_chunk_states[microbatch]
        state.send_pending = [True] * len(state.live_outputs)
        return state.live_outputs

    def can_split(self, stage: TorchStage, microbatch: int, all_differentiable: bool) -> bool:
        """Whether the split backward of zero-bubble schedules copes with this microbatch.

        Older versions fail on a tensor that has no gradient, and on an output that is a view.
        """
        if not (self._splits_at_views or stage.is_last):
            returned, _ = stage.fwd_cache[microbatch]
            if any(item._is_view() for item in returned):
                return False
        return all_differentiable or hasattr(_backward, "_autograd_grad_for_inputs")

    def loss_options(
        self, schedule: Schedule, arguments: dict[str, Any], microbatch: int
    ) -> dict[str, Any]:
        own = each[microbatch] if (each := getattr(schedule, "_loss_kwarg_mbs", None)) else {}
        return {**(arguments.get("loss_kwargs") or {}), **own}

    def forward(self, stage: TorchStage, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Runs a forward that belongs to no microbatch."""
        return module(*args, **kwargs)

    def hooks(self, stages: list[TorchStage]) -> list[Any]:
        """The user's code that `forward` runs around the module."""
        return [getattr(stage, "_forward_contexts", None) for stage in stages]

    @contextmanager
    def probing(self, stages: list[TorchStage]) -> Iterator[None]:
        """Calls the methods of the stages that PyTorch calls before and after its probe."""
        yield

    def initialize_without_probe(self, stages: list[TorchStage]) -> None:
        """Does what a job may rely on when PyTorch sets its stages up, other than the probe."""

    def probe_callbacks(self, schedule: Schedule) -> list[Callable[[], None]]:
        return list(getattr(schedule, "_post_metadata_inference_cleanups", {}).values())

    def declares(self, stage: TorchStage, training: bool) -> bool:
        """Whether the trainer has told PyTorch all that a probe would find."""
        return traced.is_traced(stage) or stage.inputs_meta is not None

    def differentiable_inputs(
        self, stage: TorchStage, received: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Those that PyTorch would make require a gradient, whatever their sender says."""
        return [] if traced.is_traced(stage) else [t for t in received if t.is_floating_point()]

    def declared_outputs(self, stage: TorchStage) -> list[TensorType] | None:
        found = None if traced.is_traced(stage) else types_of(stage._outputs_meta)
        # This version sends a gradient back for every tensor, whatever was declared.
        return found and [k._replace(gradient=k.dtype.is_floating_point) for k in found]

    def probed_outputs(self, stage: TorchStage) -> list[TensorType] | None:
        return types_of(stage._outputs_meta)
