"""Moves tensors between a stage and one neighbour, by the routes that the machine gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._native import Error
from .._tensors import Layouts, TensorType, bytes_of, dense
from .adapters import Adapter
from .buffers import BufferPool
from .machine import Crossing, Hop, Machine, Route
from .topology import global_rank

_NOTHING = torch.empty(0, device="cpu")


def _operation_fields(function: Any, peer: int, group: Any) -> dict[str, Any]:
    return vars(dist.P2POp(function, _NOTHING, peer, group))


def _operation(fields: dict[str, Any], tensor: torch.Tensor) -> dist.P2POp:
    """A copy, which spares each microbatch the constructor's checks and look-ups."""
    operation = object.__new__(dist.P2POp)
    vars(operation).update(fields, tensor=tensor)
    return operation


class Port:
    def __init__(
        self,
        stage: Any,
        other: int,
        adapter: Adapter,
        machine: Machine,
        layouts: Layouts,
        pool: BufferPool,
    ) -> None:
        """`other` is the index of a neighbour on another rank."""
        self._machine, self._layouts, self._pool = machine, layouts, pool
        self._device, peer = stage.device, global_rank(stage, other)
        outward = adapter.link_group(stage, stage.stage_index, other)
        inward = adapter.link_group(stage, other, stage.stage_index)
        self._send = _operation_fields(dist.isend, peer, outward)
        self._receive = _operation_fields(dist.irecv, peer, inward)

    def sends(self, tensors: Sequence[torch.Tensor]) -> list[dist.P2POp]:
        return [_operation(self._send, tensor) for tensor in tensors if tensor.numel()]

    def receives(self, tensors: Sequence[torch.Tensor]) -> list[dist.P2POp]:
        return [_operation(self._receive, tensor) for tensor in tensors if tensor.numel()]

    def buffers(self, kinds: Sequence[TensorType]) -> list[torch.Tensor]:
        return [self._pool.take(self._layouts.local_shape(kind), kind.dtype) for kind in kinds]

    def pack(
        self, hop: Hop, tensors: Sequence[torch.Tensor], crossing: Crossing
    ) -> list[torch.Tensor]:
        """Sends the parcels, and returns one tensor for each of the neighbour's receives."""
        packed = []
        for number, (tensor, route) in enumerate(zip(tensors, crossing.routes, strict=True)):
            posted = crossing.posted[number] if number < len(crossing.posted) else None
            if route == Route.REDISTRIBUTED and posted and posted.sharding:
                tensor = tensor.redistribute(placements=self._layouts.place(posted.sharding)[1])
            local = dense(tensor)
            if route == Route.PARCEL:
                self._machine.send_parcel(hop, bytes_of(local.cpu()))
            if posted is not None and route in (Route.PADDED, Route.PARCEL):
                (padding,) = self.buffers([posted])
                if route == Route.PADDED:
                    bytes_of(padding)[: local.nbytes].copy_(bytes_of(local))
                local = padding
            if posted is not None:
                packed.append(local)
        return packed + self.buffers(crossing.posted[len(packed) :])

    def unpack(
        self, hop: Hop, buffers: list[torch.Tensor], crossing: Crossing
    ) -> list[torch.Tensor]:
        """This rank's part of each tensor that was really sent."""
        tensors = []
        for number, kind in enumerate(crossing.actual.kinds):
            route = crossing.routes[number]
            if route == Route.PARCEL:
                data = self._machine.take_parcel(hop, self._layouts.local_bytes(kind))
                holder = data.to(self._device)
            else:
                holder = buffers[number]
            if route != Route.AS_IS:
                empty = torch.empty(0, dtype=kind.dtype, device=holder.device)
                shape = self._layouts.local_shape(kind)
                holder = empty.set_(holder.untyped_storage(), 0, shape)
            tensors.append(holder)
        return tensors

    def check_shard(self, tensor: Any, kind: TensorType) -> None:
        """The neighbour works the shape of a DTensor's shard out from that of the whole."""
        assert kind.sharding is not None
        self._layouts.remember(tensor, kind.sharding)
        found, expected = list(tensor._local_tensor.shape), list(self._layouts.local_shape(kind))
        if found != expected:
            raise Error(
                f"preshape: a DTensor of shape {list(kind.shape)} has a shard of {found} here, "
                f"where its placements give {expected}; send its local tensor instead"
            )
