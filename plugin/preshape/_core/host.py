"""All that the core knows of a trainer. A host implements these; the core calls nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from .._live.arguments import Arguments
    from .._tensors import TensorType


class Stage(Protocol):
    """One of this rank's stages."""

    index: int
    module: nn.Module
    device: torch.device

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `module` as the trainer would for a forward that belongs to no microbatch."""

    def meshes(self, names: tuple[str, ...]) -> Iterable[DeviceMesh | None]:
        """Meshes on which a received DTensor with these dimension names may live."""


class Host(Protocol):
    """One pipeline on one rank. The core keeps it for one step only."""

    group: dist.ProcessGroup
    # Whether the trainer's probe runs the loss and a backward pass.
    probes_backward: bool
    # Whether it also sends outside a batch, for which NCCL makes a communicator of two ranks.
    sends_alone: bool

    @property
    def stages(self) -> Sequence[Stage]:
        """This rank's stages, in rising order."""

    def stage_ranks(self) -> list[int]:
        """For each stage of the pipeline, the rank in `group` that holds it."""

    def make_link_groups(self) -> None:
        """Makes the groups that `link_group` returns. All ranks call it at the same point."""

    def link_group(self, source: int, destination: int) -> dist.ProcessGroup | None:
        """The group on which to post a transfer between two neighbouring stages."""

    def splits_backward(self) -> bool:
        """Whether the schedule computes the inputs' and the weights' gradients separately."""

    def probing(self) -> AbstractContextManager[None]:
        """Does to the stages what the trainer does before and after its probe."""

    def probe_callbacks(self) -> list[Callable[[], None]]:
        """What the user has registered to run after a probe."""


class Loss(NamedTuple):
    """One microbatch's loss, as a function of the last stage's output."""

    function: Callable[..., torch.Tensor]
    target: Any
    options: Mapping[str, Any]

    def __call__(self, output: Any) -> torch.Tensor:
        return self.function(output, self.target, **self.options)


@dataclass
class Step:
    """What the trainer asks for in one step. The mappings are by the index of a local stage."""

    training: bool
    # The trainer's own arguments for each microbatch.
    given: Mapping[int, list[Arguments]]
    # Returns the loss of a microbatch, on the last stage's rank.
    loss: Callable[[int], Loss | None] = lambda microbatch: None
    # The user's other code that runs in a forward, such as contexts around it.
    hooks: Callable[[], list[Any]] = list
    # These are the fields of the same names in pp/protocol/step.h.
    captured: bool = False
    stock_probes: bool = False
    told_probe: bool | None = None
    prime_obstacle: str = ""
    obstacle: str = ""
    declared: dict[int, list[TensorType] | None] = field(default_factory=dict)
    stock_outputs: dict[int, list[TensorType] | None] = field(default_factory=dict)
    # The user's `prime_inputs`.
    samples: dict[int, Sequence[torch.Tensor]] = field(default_factory=dict)
