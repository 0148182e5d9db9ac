"""Transfers that move nothing, but hold memory for as long as the job's would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._core.buffers import BufferPool
from ..._core.transfers import StageTransfers
from ..._nesting import Flat, Structure
from ..._tensors import Layouts, TensorType, dense, type_of

# What a stage received for one microbatch in the rehearsal: local tensors, and their nesting.
Received = tuple[Sequence[tuple[torch.Tensor, TensorType]], Structure]
# Some devices multiply zeros faster than other numbers.
_GRADIENT = 1e-3


@dataclass
class Transfer:
    """Takes the place of the P2POps of one microbatch on one boundary, in one direction."""

    boundary: int
    backward: bool
    microbatch: int
    sends: bool
    tensors: Sequence[torch.Tensor] = ()
    # Makes a receive's tensors, once it is posted.
    fill: Callable[[], Sequence[torch.Tensor]] = field(default=tuple)

    @property
    def peer(self) -> int:
        """Some schedules sort their operations by this."""
        return self.boundary + (self.sends != self.backward)


class Routes:
    """Which transfers a stage posts. It posts none to a stage on its own rank."""

    def __init__(self, index: int, stage_ranks: list[int], training: bool) -> None:
        self._index, self._ranks, self._training = index, stage_ranks, training

    def is_remote(self, boundary: int) -> bool:
        ranks = self._ranks
        return 0 <= boundary < len(ranks) - 1 and ranks[boundary] != ranks[boundary + 1]

    def operations(self, backward: bool, sends: bool, microbatch: int, **fields: Any) -> list[Any]:
        boundary = self._index - (sends == backward)
        if not self.is_remote(boundary) or (backward and not self._training):
            return []
        return [Transfer(boundary, backward, microbatch, sends, **fields)]


class StubTransfers(StageTransfers):
    """It uses no step machine, so a step with it teaches the cache nothing."""

    def __init__(
        self, index: int, training: bool, routes: Routes, layouts: Layouts, received: list[Received]
    ) -> None:
        self._index, self._training, self._layouts, self.hints = index, training, layouts, None
        self._routes, self._received, self._pool = routes, received, BufferPool(layouts.device)
        self.input_types = {m: [kind for _, kind in each] for m, (each, _) in enumerate(received)}
        self.output_types, self._inputs, self._gradients = {}, {}, {}
        # A stage on the same rank passes its outputs as they are, and their memory counts there.
        # So these are made before the step is measured, and outlive it.
        self._passed = [
            [local.to(layouts.device, copy=True) for local, _ in tensors]
            for tensors, _ in ([] if routes.is_remote(index - 1) else received)
        ]

    def input_receives(self, microbatch: int) -> list[Any]:
        def fill() -> list[torch.Tensor]:
            self._inputs[microbatch] = [
                self._pool.take(local.shape, local.dtype).copy_(local)
                for local, _ in self._received[microbatch][0]
            ]
            return list(self._inputs[microbatch])

        return self._routes.operations(False, False, microbatch, fill=fill)

    def put_inputs(self, microbatch: int, tensors: Sequence[torch.Tensor]) -> None:
        """The stage before is a stub, so `inputs` takes the rehearsal's tensors instead."""

    def inputs(self, microbatch: int) -> tuple[list[torch.Tensor], Structure]:
        held = self._passed[microbatch] if self._passed else self._inputs.pop(microbatch)
        tensors = [
            self._layouts.wrap(local.detach(), kind).requires_grad_(kind.gradient)
            for local, kind in zip(held, self.input_types[microbatch], strict=True)
        ]
        return tensors, self._received[microbatch][1]

    def note_outputs(self, microbatch: int, outputs: Flat) -> None:
        self.output_types[microbatch] = [type_of(t, self._training) for t in outputs.tensors]

    def output_sends(self, microbatch: int, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return self._routes.operations(False, True, microbatch, tensors=list(map(dense, tensors)))

    def gradient_receives(self, microbatch: int) -> list[Any]:
        def fill() -> list[torch.Tensor]:
            self._gradients[microbatch] = self._made_gradients(microbatch, self._pool)
            return list(self._gradients[microbatch])

        return self._routes.operations(True, False, microbatch, fill=fill)

    def put_gradients(self, microbatch: int, gradients: Sequence[torch.Tensor]) -> None:
        self._gradients[microbatch] = self._made_gradients(microbatch, None)

    def output_gradients(self, microbatch: int) -> tuple[torch.Tensor | None, ...]:
        if microbatch not in self._gradients:
            self.put_gradients(microbatch, ())
        found = iter(self._gradients.pop(microbatch))
        return tuple([next(found) if t.gradient else None for t in self.output_types[microbatch]])

    def gradient_sends(self, microbatch: int, gradients: list[torch.Tensor]) -> list[Any]:
        return self._routes.operations(True, True, microbatch, tensors=list(map(dense, gradients)))

    def _made_gradients(self, microbatch: int, pool: BufferPool | None) -> list[torch.Tensor]:
        return [
            pool.take(kind.shape, kind.dtype).fill_(_GRADIENT)
            if pool is not None and kind.sharding is None
            else self._layouts.zero_gradient(kind).fill_(_GRADIENT)
            for kind in self.output_types[microbatch]
            if kind.gradient
        ]
