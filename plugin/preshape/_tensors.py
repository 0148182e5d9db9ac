"""Converts between tensors, DTensors included, and their types."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, placement_types

from ._native import Error

if TYPE_CHECKING:
    from ._core.host import Stage

_DTYPE_NAMES = """
bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float8_e4m3fn float8_e4m3fnuz float8_e5m2
float8_e5m2fnuz float8_e8m0fnu float16 bfloat16 float32 float64 complex32 complex64 complex128
"""
# The dtypes that a plan can name.
DTYPES: frozenset[torch.dtype] = frozenset(getattr(torch, name) for name in _DTYPE_NAMES.split())


class Sharding(NamedTuple):
    mesh_names: tuple[str, ...]
    mesh_shape: tuple[int, ...]
    placements: tuple[str, ...]


class TensorType(NamedTuple):
    # A DTensor's global shape. In a trace, it may hold symbols.
    shape: tuple[Any, ...]
    dtype: torch.dtype
    gradient: bool = False
    sharding: Sharding | None = None

    def to_json(self) -> dict[str, Any]:
        """As in a plan file."""
        fields = {
            "shape": list(self.shape),
            "dtype": str(self.dtype).removeprefix("torch."),
            "requires_grad": self.gradient,
        }
        return fields | {"sharding": self.sharding._asdict()} if self.sharding else fields

    @staticmethod
    def from_json(fields: dict[str, Any]) -> TensorType:
        found = fields.get("sharding")
        sharding = found and Sharding(*(tuple(found[name]) for name in Sharding._fields))
        dtype = getattr(torch, fields["dtype"])
        return TensorType(tuple(fields["shape"]), dtype, fields["gradient"], sharding)


def _placement_name(placement: Any) -> str | None:
    if type(placement) is Shard:
        return f"shard({placement.dim})"
    if type(placement) is placement_types._StridedShard:
        return f"strided({placement.dim},{placement.split_factor})"
    if type(placement) is Partial:
        return f"partial({placement.reduce_op})"
    return "replicate" if placement.is_replicate() else None


def _placement(name: str) -> Any:
    kind, _, argument = name.rstrip(")").partition("(")
    if kind == "shard" and argument.isdigit():
        return Shard(int(argument))
    if kind == "strided":
        dimension, factor = map(int, argument.split(","))
        return placement_types._StridedShard(dimension, split_factor=factor)
    if kind == "partial":
        return Partial(argument)
    if name == "replicate":
        return Replicate()
    raise Error(f"preshape: the placement {name} cannot cross a boundary")


def nameable(tensor: torch.Tensor) -> torch.Tensor:
    """Completes a reduction that has state of its own, such as an embedding's or a norm's."""
    if not isinstance(tensor, DTensor) or all(map(_placement_name, tensor.placements)):
        return tensor
    placements = [item if _placement_name(item) else Replicate() for item in tensor.placements]
    return tensor.redistribute(placements=placements)


def type_of(tensor: torch.Tensor, gradients: bool = True) -> TensorType:
    sharding = None
    if type(tensor) is not torch.Tensor and isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        sharding = Sharding(
            tuple(mesh.mesh_dim_names or [""] * mesh.ndim),
            tuple(mesh.shape),
            tuple(_placement_name(item) or "replicate" for item in tensor.placements),
        )
    return TensorType(tensor.shape, tensor.dtype, gradients and tensor.requires_grad, sharding)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of `tensor`, as a plain tensor."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if type(tensor) is not torch.Tensor:
        if isinstance(tensor, DTensor):
            tensor = tensor.to_local()
        if hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of `tensor`, in the one layout in which tensors travel between ranks."""
    return local_part(tensor).contiguous()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Layouts:
    """Places tensors of given types on one stage's device and meshes."""

    def __init__(self, stage: Stage, meshes: dict[Any, Any]) -> None:
        """`meshes` keeps those that were found, from step to step."""
        self._stage, self._meshes, self.device = stage, meshes, stage.device

    def local_shape(self, tensor_type: TensorType) -> Sequence[Any]:
        if tensor_type.sharding is None:
            return tensor_type.shape
        mesh, placements = self.place(tensor_type.sharding)
        if any(name.startswith("strided") for name in tensor_type.sharding.placements):
            from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

            return compute_local_shape_and_global_offset(tensor_type.shape, mesh, placements)[0]
        shape = list(tensor_type.shape)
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

    def local_bytes(self, tensor_type: TensorType) -> int:
        return math.prod(self.local_shape(tensor_type)) * tensor_type.dtype.itemsize

    def local(self, tensor_type: TensorType, factory: Any = torch.empty) -> torch.Tensor:
        return factory(self.local_shape(tensor_type), dtype=tensor_type.dtype, device=self.device)

    def wrap(self, local: torch.Tensor, tensor_type: TensorType) -> torch.Tensor:
        if tensor_type.sharding is None:
            return local
        shape = torch.Size(tensor_type.shape)
        mesh, placements = self.place(tensor_type.sharding)
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=_strides(shape))

    def zero_gradient(self, tensor_type: TensorType) -> torch.Tensor:
        if tensor_type.sharding is not None:
            names = ("replicate" if "partial" in n else n for n in tensor_type.sharding.placements)
            tensor_type = tensor_type._replace(
                sharding=tensor_type.sharding._replace(placements=tuple(names))
            )
        return self.wrap(self.local(tensor_type, torch.zeros), tensor_type)

    def place(self, sharding: Sharding) -> tuple[Any, list[Any]]:
        key = sharding[:2]
        if key not in self._meshes:
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                self._meshes[key] = self._find_mesh(*key)
        return self._meshes[key], [_placement(name) for name in sharding.placements]

    def remember(self, tensor: DTensor, sharding: Sharding) -> None:
        """A gradient comes back on the mesh of a tensor that the stage has sent."""
        self._meshes.setdefault(sharding[:2], tensor.device_mesh)

    def _find_mesh(self, names: tuple[str, ...], shape: tuple[int, ...]) -> Any:
        for mesh in self._candidates(names):
            if tuple(mesh.shape) == shape:
                return mesh
        raise Error(
            f"preshape: stage {self._stage.index} receives a DTensor on the mesh {names} of "
            f"shape {shape}, but has no such mesh; pass get_mesh to PipelineStage"
        )

    def _candidates(self, names: tuple[str, ...]) -> Iterator[Any]:
        held = (p.device_mesh for p in self._stage.module.parameters() if isinstance(p, DTensor))
        for mesh in itertools.chain(self._stage.meshes(names), held):
            if mesh is None:
                continue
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
