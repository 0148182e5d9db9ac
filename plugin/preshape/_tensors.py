"""Converts between tensors, DTensors included, and their descriptions in a plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from json import loads
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ._native import Error

Spec = dict[str, Any]


def placement_name(placement: Any) -> str:
    if type(placement) is Shard:
        return f"shard({placement.dim})"
    if type(placement) is Partial:
        return f"partial({placement.reduce_op})"
    return "replicate" if placement.is_replicate() else repr(placement)


def _placement(name: str) -> Any:
    kind, _, argument = name.rstrip(")").partition("(")
    if kind == "shard" and argument.isdigit():
        return Shard(int(argument))
    if kind == "partial":
        return Partial(argument)
    if name == "replicate":
        return Replicate()
    raise Error(f"preshape: the placement {name} cannot cross a boundary")


def describe(tensor: torch.Tensor) -> Spec:
    spec = {
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "requires_grad": tensor.requires_grad,
    }
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        spec["sharding"] = {
            "mesh_names": list(mesh.mesh_dim_names or [""] * mesh.ndim),
            "mesh_shape": list(mesh.shape),
            "placements": [placement_name(placement) for placement in tensor.placements],
        }
    return spec


@lru_cache(maxsize=64)
def parse(signature: str) -> list[Spec]:
    """The result is shared, and must not be changed."""
    return loads(signature)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of `tensor`, in the one layout in which tensors travel."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.to_local()
    if hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    return tensor.resolve_conj().resolve_neg().contiguous()


def outputs_of(result: Any) -> tuple[Any, ...]:
    return tuple(result) if type(result) in (tuple, list) else (result,)


class Layouts:
    """Places the tensors of a plan on one stage's device and meshes.

    A DTensor's gradient travels with the tensor's own placements, except that a partial value has
    a replicated gradient. Both ends know that from the plan, with no backward pass.
    """

    def __init__(self, stage: Any) -> None:
        self._stage = stage
        self._meshes: dict[Any, Any] = {}

    def local_shape(self, spec: Spec) -> list[Any]:
        shape = list(spec["shape"])
        if spec.get("sharding"):
            mesh, placements = self._place(spec, gradient=False)
            for count, index, placement in zip(
                mesh.shape, mesh.get_coordinate(), placements, strict=True
            ):
                if placement.is_shard():
                    size = shape[placement.dim]
                    if size % count == 0:
                        shape[placement.dim] = size // count
                    else:
                        chunk = size // count + 1
                        shape[placement.dim] = max(0, min(chunk, size - chunk * index))
        return shape

    def make(self, spec: Spec, factory: Any, gradient: bool = False) -> torch.Tensor:
        dtype = getattr(torch, spec["dtype"])
        local = factory(self.local_shape(spec), dtype=dtype, device=self._stage.device)
        return self.wrap(local, spec, gradient)

    def wrap(self, local: torch.Tensor, spec: Spec, gradient: bool = False) -> torch.Tensor:
        if not spec.get("sharding"):
            return local
        shape = torch.Size(spec["shape"])
        mesh, placements = self._place(spec, gradient)
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=_strides(shape))

    def dense_gradient(self, gradient: torch.Tensor | None, spec: Spec) -> torch.Tensor:
        if gradient is None:
            gradient = self.make(spec, torch.zeros, gradient=True)
        elif spec.get("sharding"):
            gradient = gradient.redistribute(placements=self._place(spec, gradient=True)[1])
        return dense(gradient)

    def _place(self, spec: Spec, gradient: bool) -> tuple[Any, list[Any]]:
        sharding = spec["sharding"]
        placements = [_placement(name) for name in sharding["placements"]]
        if gradient:
            placements = [Replicate() if item.is_partial() else item for item in placements]
        key = (tuple(sharding["mesh_names"]), tuple(sharding["mesh_shape"]))
        if key not in self._meshes:
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                self._meshes[key] = self._find_mesh(*key)
        return self._meshes[key], placements

    def _find_mesh(self, names: tuple[str, ...], shape: tuple[int, ...]) -> Any:
        for mesh in self._candidates(names):
            if mesh is not None and tuple(mesh.shape) == shape:
                return mesh
        raise Error(
            f"preshape: stage {self._stage.stage_index} receives a DTensor on the mesh {names} of "
            f"shape {shape}, but has no such mesh; pass get_mesh to PipelineStage"
        )

    def _candidates(self, names: tuple[str, ...]) -> Iterator[Any]:
        known = getattr(self._stage, "_mesh_cache", None)
        meshes = list(known._cache.values()) if known is not None else []
        if known is not None and known._get_mesh_cb is not None:
            yield known._get_mesh_cb(names if all(names) else (), None)
        meshes += [p.device_mesh for p in self._stage.submod.parameters() if isinstance(p, DTensor)]
        for mesh in meshes:
            own = tuple(mesh.mesh_dim_names or [""] * mesh.ndim)
            if own == names:
                yield mesh
            elif all(names) and set(names) <= set(own):
                yield mesh[names]


def _strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * torch.sym_max(size, 1)
    return tuple(reversed(strides))
