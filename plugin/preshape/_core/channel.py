"""Moves tensors between a stage and one neighbour, by the routes that the machine gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .._native import Error
from .._tensors import Layouts, TensorType, bytes_of, dense
from .buffers import BufferPool
from .codec import Crossing
from .host import Host
from .machine import Hop, Machine

_NOTHING = torch.empty(0, device="cpu")


class PeerOps(NamedTuple):
    """The fields of the P2POps to one neighbour. Their constructor is slow, so it runs once."""

    send: dict[str, Any]
    receive: dict[str, Any]

    @staticmethod
    def of(host: Host, own: int, other: int) -> PeerOps:
        """Takes the indices of a local stage, and of a neighbour on another rank."""
        peer = dist.get_global_rank(host.group, host.stage_ranks()[other])
        return PeerOps(
            vars(dist.P2POp(dist.isend, _NOTHING, peer, host.link_group(own, other))),
            vars(dist.P2POp(dist.irecv, _NOTHING, peer, host.link_group(other, own))),
        )


def _operation(fields: dict[str, Any], tensor: torch.Tensor) -> dist.P2POp:
    operation = object.__new__(dist.P2POp)
    operation.__dict__ = {**fields, "tensor": tensor}
    return operation


class PeerChannel:
    """A tensor with no elements is neither sent nor received."""

    def __init__(self, ops: PeerOps, machine: Machine, layouts: Layouts, pool: BufferPool) -> None:
        self._ops, self._machine, self._layouts, self._pool = ops, machine, layouts, pool

    def sends(self, tensors: Sequence[torch.Tensor]) -> list[dist.P2POp]:
        return [_operation(self._ops.send, local) for t in tensors if (local := dense(t)).numel()]

    def receives(
        self, signature: Sequence[TensorType]
    ) -> tuple[list[torch.Tensor], list[dist.P2POp]]:
        """Returns a buffer for each tensor, and the operations that fill the buffers."""
        buffers = [self._pool.take(self._layouts.local_shape(t), t.dtype) for t in signature]
        return buffers, [_operation(self._ops.receive, each) for each in buffers if each.numel()]

    def pack(
        self, hop: Hop, tensors: Sequence[torch.Tensor], crossing: Crossing
    ) -> list[torch.Tensor]:
        """Sends what travels out of band, and returns a tensor for each posted receive."""
        packed = []
        for number, (tensor, route) in enumerate(zip(tensors, crossing.routes, strict=True)):
            posted = crossing.posted[number] if number < len(crossing.posted) else None
            if route == "redistributed" and posted and posted.sharding:
                tensor = tensor.redistribute(placements=self._layouts.place(posted.sharding)[1])
            local = dense(tensor)
            if route == "out of band":
                self._machine.call("send_out_of_band", *hop, bytes_of(local.cpu()))
            if posted is not None and route in ("padded", "out of band"):
                padding = self._padding(posted)
                if route == "padded":
                    bytes_of(padding)[: local.nbytes].copy_(bytes_of(local))
                local = padding
            if posted is not None:
                packed.append(local)
        return packed + [self._padding(each) for each in crossing.posted[len(packed) :]]

    def unpack(
        self, hop: Hop, buffers: list[torch.Tensor], crossing: Crossing
    ) -> list[torch.Tensor]:
        """Returns this rank's part of each tensor that was really sent."""
        tensors = []
        for number, each in enumerate(crossing.actual.signature):
            route = crossing.routes[number]
            if route == "out of band":
                data = self._machine.take_out_of_band(hop, self._layouts.local_bytes(each))
                holder = data.to(self._pool.device)
            else:
                holder = buffers[number]
            if route != "as is":
                empty = torch.empty(0, dtype=each.dtype, device=holder.device)
                holder = empty.set_(holder.untyped_storage(), 0, self._layouts.local_shape(each))
            tensors.append(holder)
        return tensors

    def check_shard(self, tensor: DTensor, tensor_type: TensorType) -> None:
        """The neighbour works out the shape of a DTensor's shard from that of the whole."""
        assert tensor_type.sharding is not None
        self._layouts.remember(tensor, tensor_type.sharding)
        found, expected = tensor._local_tensor.shape, self._layouts.local_shape(tensor_type)
        if list(found) != list(expected):
            raise Error(
                f"preshape: a DTensor of shape {list(tensor.shape)} has a shard of {list(found)} "
                f"here, where its placements give {list(expected)}; send its local tensor instead"
            )

    def _padding(self, posted: TensorType) -> torch.Tensor:
        padding = self._pool.take(self._layouts.local_shape(posted), posted.dtype)
        bytes_of(padding).zero_()
        return padding
