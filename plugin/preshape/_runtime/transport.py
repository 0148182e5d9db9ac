"""Makes a PipelineStage send and receive by the plan, with its own shapes for each microbatch."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

from .._patches import Patches
from .._tensors import Layouts, Spec, dense, outputs_of
from .adapters import (
    SPLITS_AROUND_CONSTANTS,
    SPLITS_AT_VIEWS,
    TRANSPORT,
    ShapeExchangeAdapter,
    global_rank,
)
from .buffers import BufferPool

_ACTIVATIONS, _GRADIENTS = "activations", "gradients"


class Transport:
    """Its public methods take the place of the stage's own, which have the same names."""

    def __init__(self, stage: Any, adapter: ShapeExchangeAdapter) -> None:
        self._stage, self._adapter = stage, adapter
        self._layouts = Layouts(stage)
        self._inputs: list[list[Spec]] = []
        self._outputs: list[list[Spec]] = []
        self._pools: dict[tuple[str, int], BufferPool] = {}
        self._arrived: dict[tuple[str, int], list[torch.Tensor | None]] = {}
        # The microbatches whose backward ran in one piece though the schedule splits it.
        self._whole: set[int] = set()
        self._backwards = 0

    def install(
        self, inputs: list[list[Spec]], outputs: list[list[Spec]], patches: Patches
    ) -> None:
        """Takes the stage over for one step, given what each microbatch receives and sends."""
        stage = self._stage
        self._inputs, self._outputs = inputs, outputs
        self._arrived.clear()
        self._whole.clear()
        self._backwards = 0
        for pool in self._pools.values():
            pool.release_escaped()
        self._send_activations = stage.get_fwd_send_ops
        self._backward = stage.backward_one_chunk
        self._backward_weight = stage.backward_weight_one_chunk
        for name in (*TRANSPORT, "backward_one_chunk", "backward_weight_one_chunk"):
            patches.set(stage, name, getattr(self, name))
        targets = [] if stage.is_last else [stage.stage_index + 1]
        patches.set(stage, "act_send_info", defaultdict(targets.copy))
        patches.set(stage, "chunks", len(inputs))
        self._adapter.take_over(stage, max(map(len, inputs)), patches)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receive(_ACTIVATIONS, fwd_chunk_id, self._inputs[fwd_chunk_id], -1)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receive(_GRADIENTS, bwd_chunk_id, self._outputs[bwd_chunk_id], 1)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        operations = self._send_activations(fwd_chunk_id)
        for operation in operations:
            operation.tensor = dense(operation.tensor)
        return operations

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        gradients = self.get_local_bwd_output(bwd_chunk_id)
        return [self._operation(dist.isend, item, -1) for item in gradients if item is not None]

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        self._arrived[_ACTIVATIONS, mb_index] = [dense(t) for t in outputs_of(prev_stage_outputs)]

    def get_local_bwd_output(self, mb_index: int) -> tuple[torch.Tensor | None, ...]:
        if not self._stage.has_backward:
            return ()
        gradients = self._stage.bwd_cache.pop(mb_index, ())
        return tuple(
            self._layouts.dense_gradient(gradients[index], spec) if spec["gradient"] else None
            for index, spec in enumerate(self._inputs[mb_index])
        )

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        self._arrived[_GRADIENTS, mb_index] = list(next_stage_bwd_outputs)

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> tuple[torch.Tensor, ...]:
        arrived = self._arrived.pop((_ACTIVATIONS, fwd_chunk_id), [])
        return tuple(
            self._layouts.wrap(tensor, spec).requires_grad_(spec["gradient"])
            for tensor, spec in zip(arrived, self._inputs[fwd_chunk_id], strict=True)
        )

    def _retrieve_recv_grads(self, bwd_chunk_id: int) -> tuple[torch.Tensor | None, ...]:
        arrived = self._arrived.pop((_GRADIENTS, bwd_chunk_id))
        return tuple(
            None if tensor is None else self._layouts.wrap(tensor, spec, gradient=True)
            for tensor, spec in zip(arrived, self._outputs[bwd_chunk_id], strict=True)
        )

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, **options: Any
    ) -> None:
        self._backwards += 1
        if not full_backward and not self._can_split(bwd_chunk_id):
            self._whole.add(bwd_chunk_id)
            full_backward, options["last_backward"] = True, self._backwards == len(self._inputs)
        self._backward(bwd_chunk_id, loss=loss, full_backward=full_backward, **options)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, **options: Any) -> None:
        if bwd_chunk_id not in self._whole:
            self._backward_weight(bwd_chunk_id, **options)

    def _can_split(self, microbatch: int) -> bool:
        """PyTorch's split backward finds weight gradients only on its way to input gradients."""
        if self._stage.is_first or self._stage.dw_builder:
            return True
        if not (SPLITS_AT_VIEWS or self._stage.is_last):
            returned, _ = self._stage.fwd_cache[microbatch]
            if any(isinstance(item, torch.Tensor) and item._is_view() for item in returned):
                return False
        inputs = [spec["gradient"] for spec in self._inputs[microbatch]]
        outputs = [spec["gradient"] for spec in self._outputs[microbatch]]
        return any(inputs) and (SPLITS_AROUND_CONSTANTS or all(inputs + outputs))

    def _receive(
        self, kind: str, microbatch: int, specs: list[Spec], side: int
    ) -> list[dist.P2POp]:
        buffers = [
            self._buffer(kind, index, spec) if kind == _ACTIVATIONS or spec["gradient"] else None
            for index, spec in enumerate(specs)
        ]
        self._arrived[kind, microbatch] = buffers
        return [self._operation(dist.irecv, item, side) for item in buffers if item is not None]

    def _buffer(self, kind: str, index: int, spec: Spec) -> torch.Tensor:
        if (kind, index) not in self._pools:
            self._pools[kind, index] = BufferPool(torch.device(self._stage.device))
        shape = self._layouts.local_shape(spec)
        return self._pools[kind, index].take(shape, getattr(torch, spec["dtype"]))

    def _operation(self, function: Any, tensor: torch.Tensor, side: int) -> dist.P2POp:
        return transfer(
            self._stage, self._adapter, function, tensor, self._stage.stage_index + side
        )


def transfer(
    stage: Any, adapter: ShapeExchangeAdapter, function: Any, tensor: torch.Tensor, other: int
) -> dist.P2POp:
    """A send to, or a receive from, the stage with index `other`."""
    ends = (stage.stage_index, other) if function is dist.isend else (other, stage.stage_index)
    return dist.P2POp(function, tensor, global_rank(stage, other), adapter.link_group(stage, *ends))
