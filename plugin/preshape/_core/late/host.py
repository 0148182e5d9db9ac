"""What the core needs of such a trainer, beside what ../host.py describes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from ..executor import Executor
from ..host import Host, Stage
from ..recorder import Recorder

# Calls a function that uses the machine. If that fails in shadow mode, the job goes on without it.
Attempt = Callable[[Callable[[], Any]], None]


class LateHost(Host, Protocol):
    """One call of the trainer's schedule. Each stage sends one tensor for each microbatch."""

    training: bool
    microbatches: int
    # Whether the trainer would send a shape before each tensor.
    exchanges_shapes: bool
    # The trainer's source of batches for each of `stages`.
    iterators: list[Any]

    def only(self, stage: Stage) -> LateHost:
        """For a rehearsal: a copy with just this stage, as if all stages were on this rank."""

    def run(self, iterators: list[Any]) -> Any:
        """Runs the trainer's schedule on these batches, and returns what it does."""

    def taking_over(
        self, executor: Executor, recorder: Recorder, shadow: Attempt | None
    ) -> AbstractContextManager[None]:
        """Makes `run` move the tensors by the machine, or in shadow mode only report them."""

    def timing(self, recorder: Recorder) -> AbstractContextManager[None]:
        """Makes `run` record its forwards and backwards as spans."""

    def forward(
        self, stage: Stage, received: torch.Tensor | None, iterator: Any, loss: bool
    ) -> Any:
        """Runs the trainer's forward on a batch of `iterator`, with the loss if `loss` is true."""

    def boundary_settings(self) -> dict[str, Any]:
        """The trainer's settings that are known to change what the stages send."""

    def trunk(self) -> nn.Module | None:
        """A module of the first stage whose first argument is like the tensors between stages."""

    def replica_groups(self) -> list[dist.ProcessGroup]:
        """The tensor-parallel group, and then the others whose ranks hold the same stages."""

    def prime_obstacle(self, now: bool) -> str:
        """Why `probing` could not undo a priming run: in this step if `now`, and else in any."""
