"""Puts PyTorch's fake process group in place of every back end that the trainer asks for."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from . import splitting
from .task import current, publish

# What a rank may broadcast to the ranks that are rehearsed after it, in one call and in all.
_BROADCAST_BYTES, _ALL_BROADCAST_BYTES = 1 << 24, 1 << 28
_ALL_TO_ALL = ("alltoall_", "alltoall_base_")
_OTHERS = ("allreduce_", "allreduce_coalesced_", "allgather_", "_allgather_base_", "broadcast_")


def install() -> None:
    c10d.rendezvous = _rendezvous
    c10d._new_process_group_helper = partial(_new_group, c10d._new_process_group_helper)
    dist.ProcessGroup.broadcast = _replayed(dist.ProcessGroup.broadcast)
    dist.ProcessGroup.monitored_barrier = lambda *_, **__: None
    dist.ProcessGroup._get_sequence_number_for_group = lambda _: 0


def _rendezvous(_url: str, rank: int = -1, size: int = -1, **_: Any) -> Iterator[Any]:
    ours = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank not in (-1, ours[0]) or size not in (-1, ours[1]):
        current().fail(
            f"the trainer joins as rank {rank} of {size}, whatever RANK and WORLD_SIZE say"
        )
    yield dist.HashStore(), *ours


def _new_group(make: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes a fake group that reports the real back end and device, so that PyTorch and the
    trainer act as in the job."""
    splitting.install()
    current().await_turn()
    call = inspect.signature(make).bind(*args, **kwargs)
    asked, device = call.arguments["backend"], call.arguments.get("device_id")
    call.arguments.update(backend=dist.Backend("fake"), backend_options=None, device_id=None)
    group, store = make(*call.args, **call.kwargs)
    if group in c10d._world.pg_map:
        c10d._world.pg_map[group] = asked, c10d._world.pg_map[group][1]
        if device is not None:
            group.bound_device_id = device
    return group, store


def _replayed(broadcast: Any) -> Any:
    """Trainers take seeds, names and settings from rank 0, which is rehearsed first."""
    counts: Counter[Any] = Counter()

    def replay(group: dist.ProcessGroup, tensors: Any, options: Any, *rest: Any) -> Any:
        if isinstance(tensors, list) and tensors[0].nbytes <= _BROADCAST_BYTES:
            ranks, tensor = tuple(dist.get_process_group_ranks(group)), tensors[0].detach()
            counts[ranks] += 1
            counts["bytes"] += tensor.nbytes
            path = current().folder.parent / f"broadcast{hash(ranks)}-{counts[ranks]}"
            if options.rootRank != group.rank():
                sent = torch.load(path) if path.exists() else tensor
                if sent.shape == tensor.shape:
                    tensor.copy_(sent)
            elif counts["bytes"] <= _ALL_BROADCAST_BYTES and type(tensor) is torch.Tensor:
                publish(path, tensor.to("cpu", copy=True))
        return broadcast(group, tensors, options, *rest)

    return replay


class Collectives:
    """Notes what the fake group has answered in a stage's forward, from compiled code too."""

    def __init__(self) -> None:
        # Whether the forward exchanged tokens or integers, and whether it combined other values.
        self.routes = self.reduces = self._watching = False
        self._library = torch.library.Library("c10d", "IMPL")
        for name in _ALL_TO_ALL + _OTHERS:
            self._library.impl(name, partial(self._call, name), "BackendSelect", with_keyset=True)
        # A trace, which runs in a child, must see the operators as the real job has them.
        os.register_at_fork(after_in_child=self._library._destroy)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._watching = True
        yield
        self._watching = False

    def _call(self, name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if name == "alltoall_base_":
            # Some versions leave the result unwritten, and it may be used as sizes.
            result, sent = args[0].detach(), args[1].detach()
            result.copy_(sent) if result.shape == sent.shape else result.zero_()
        if self._watching:
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            counts = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)
            self.routes |= counts or name in _ALL_TO_ALL
            self.reduces |= "gather" not in name
        keys = keys.remove(torch.DispatchKey.BackendSelect)
        return getattr(torch.ops.c10d, name).default.redispatch(keys, *args, **kwargs)
