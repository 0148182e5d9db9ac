"""PyTorch 2.10 and 2.11: neighbours pass meta tensors along, after a handshake."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed.pipelining import PipelineStage, _backward

from ..._patches import Patches
from ..._tensors import DTYPE_NUMBERS, TensorType
from .. import traced

# The methods of a stage that move tensors, which preshape replaces. Every version has them.
CARRIED = (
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
        hasattr(meta, "placements") or getattr(meta, "dtype", None) not in DTYPE_NUMBERS
        for meta in metas
    ):
        return None
    return [TensorType(meta.shape, meta.dtype, meta.requires_grad) for meta in metas]


def _nothing(*_: Any) -> None:
    pass


class ShapeExchangeAdapter:
    # Whether a schedule sends outside a batch, which NCCL gives a communicator of two ranks.
    sends_alone = False

    def __init__(self) -> None:
        # Whether the split backward of zero-bubble schedules copes with tensors that have no
        # gradient, and with outputs that are views, which cannot be detached in place.
        self.splits_around_constants = hasattr(_backward, "_autograd_grad_for_inputs")
        self.splits_at_views = "_is_view" in _backward.stage_backward_input.__code__.co_names

    def obstacle(self, stage: Any) -> str:
        """Why preshape cannot carry this stage's tensors."""
        if not isinstance(stage, PipelineStage) and not traced.is_traced(stage):
            return f"stage {stage.stage_index} is no PipelineStage, but a {type(stage).__name__}"
        for kind in type(stage).__mro__:
            if kind.__module__ == PipelineStage.__module__:
                break
            for name in sorted(vars(kind).keys() & set(CARRIED)):
                return f"the class {kind.__name__} of stage {stage.stage_index} has its own {name}"
        return traced.obstacle(stage) if traced.is_traced(stage) else ""

    def take_over(self, stage: Any, patches: Patches) -> None:
        """Readies a stage that PyTorch has not set up."""
        patches.set(stage, "_validate_fwd_input", _nothing)
        patches.set(stage, "_validate_fwd_outputs", _nothing)

    def prepare_groups(self, stages: list[Any]) -> None:
        pass

    def link_group(self, stage: Any, source: int, destination: int) -> Any:
        return stage.group

    def forward(self, stage: Any, module: Any, args: Any, kwargs: Any) -> Any:
        """A forward that is no microbatch's."""
        return module(*args, **kwargs)

    @contextmanager
    def probing(self, schedule: Any, stages: list[Any]) -> Iterator[None]:
        """Calls what PyTorch calls before and after its probe."""
        yield

    def declares(self, stage: Any, training: bool) -> bool:
        """Whether the trainer has told PyTorch all that a probe would find."""
        return traced.is_traced(stage) or stage.inputs_meta is not None

    def probes_again(self) -> bool:
        """Whether PyTorch probes at each switch between training and evaluation."""
        return False

    def declared_outputs(self, stage: Any) -> list[TensorType] | None:
        kinds = None if traced.is_traced(stage) else types_of(stage._outputs_meta)
        # This version sends a gradient back for every tensor, whatever was declared.
        return kinds and [k._replace(gradient=k.dtype.is_floating_point) for k in kinds]

    def probed_outputs(self, stage: Any) -> list[TensorType] | None:
        return types_of(stage._outputs_meta)
