"""Moves tensors between a stage and one neighbour, by the routes that the machine gives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._native import Error
from .._tensors import Layouts, TensorType, bytes_of, dense
from .adapters import Adapter
from .buffers import BufferPool
from .machine import Crossing, Hop, Machine, Route
from .topology import global_rank

_NOTHING = torch.empty(0, device="cpu")


class Address(NamedTuple):
    """The fields of a P2POp, kept to spare each microbatch its constructor's look-ups."""

    send: dict[str, Any]
    receive: dict[str, Any]

    @staticmethod
    def of(stage: Any, other: int, adapter: Adapter) -> Address:
        """`other` is the index of a neighbour on another rank."""
        peer, own = global_rank(stage, other), stage.stage_index
        return Address(
            vars(dist.P2POp(dist.isend, _NOTHING, peer, adapter.link_group(stage, own, other))),
            vars(dist.P2POp(dist.irecv, _NOTHING, peer, adapter.link_group(stage, other, own))),
        )


def _operations(fields: dict[str, Any], tensors: Sequence[torch.Tensor]) -> list[dist.P2POp]:
    operations = []
    for tensor in tensors:
        if tensor.numel():
            operations.append(operation := object.__new__(dist.P2POp))
            operation.__dict__ = {**fields, "tensor": tensor}
    return operations


class Port:
    def __init__(
        self, address: Address, machine: Machine, layouts: Layouts, pool: BufferPool
    ) -> None:
        self._machine, self._layouts, self._pool = machine, layouts, pool
        self.sends = partial(_operations, address.send)
        self.receives = partial(_operations, address.receive)

    def buffers(self, kinds: Sequence[TensorType]) -> list[torch.Tensor]:
        buffers = []
        for kind in kinds:
            shape = kind.shape if kind.sharding is None else self._layouts.local_shape(kind)
            buffers.append(self._pool.take(shape, kind.dtype))
        return buffers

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
                holder = data.to(self._pool.device)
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
