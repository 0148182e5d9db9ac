"""Which stages a rank runs, and how each is wrapped and sharded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from .._exported.parts import Numbered
from .._native import Error

# It changes a module in place, or returns the module that takes its place.
Wrap = Callable[[nn.Module], nn.Module | None]


class Placement:
    def __init__(self, mesh: DeviceMesh, count: int, layout: str) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise Error(f"preshape: expected a DeviceMesh, but got a {type(mesh).__name__}")
        names = mesh.mesh_dim_names or ()
        dim = names.index("pp") if "pp" in names else 0
        self.group = mesh.get_group(dim)
        self.indices = _own_stages(count, self.group.rank(), self.group.size(), layout)
        self.device = torch.device("cpu")
        if mesh.device_type != "cpu":
            index = torch.get_device_module(mesh.device_type).current_device()
            self.device = torch.device(mesh.device_type, index)
        self._shards = None
        if mesh.size() > self.group.size():
            if mesh.ndim > (3 if names else 2):
                raise Error(
                    f"preshape: a mesh has at most 2 dimensions, or 3 with names, but this has "
                    f"{mesh.ndim}; pass the pipeline's alone, and shard the stages yourself"
                )
            others = tuple(name for at, name in enumerate(names) if at != dim)
            self._shards = (
                mesh[others]
                if names
                else DeviceMesh.from_group(mesh.get_group(1), mesh.device_type)
            )

    def wrapped(
        self, stage: nn.Module, wrap_block: Wrap | None, wrap_stage: Wrap | None
    ) -> nn.Module:
        for owner, name in list(_blocks(stage)):
            owner.register_module(name, self._wrapped(owner._modules[name], wrap_block))
        return self._wrapped(stage, wrap_stage)

    def _wrapped(self, module: nn.Module, wrap: Wrap | None) -> nn.Module:
        if wrap is not None and isinstance(result := wrap(module), nn.Module):
            module = result
        if self._shards is not None and not isinstance(module, FSDPModule):
            fully_shard(module, mesh=self._shards)
        return module


def _own_stages(count: int, rank: int, ranks: int, layout: str) -> list[int]:
    if layout not in ("loop", "v"):
        raise Error(f'preshape: layout must be "loop" or "v", but is {layout!r}')
    if count < 1 or count % ranks:
        raise Error(
            f"preshape: cannot share {count} stages evenly among the pipeline's {ranks} ranks; "
            f"ask for a multiple of {ranks}"
        )
    return [
        turn * ranks + (ranks - 1 - rank if layout == "v" and turn % 2 else rank)
        for turn in range(count // ranks)
    ]


def _blocks(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """The outermost modules that are items of a list and are called, each as its list and name."""
    for name, child in module.named_children():
        if isinstance(module, Numbered) and type(child).forward is not nn.Module.forward:
            yield module, name
        else:
            yield from _blocks(child)
