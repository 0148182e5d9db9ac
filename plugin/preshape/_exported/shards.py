"""The safetensors files that make up one model, read a few megabytes at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from .._native import Error
from .names import local

# A file's pages count as the rank's memory while it is mapped, so it is mapped anew for each piece.
_PIECE_ELEMENTS = 1 << 21


def file_names(variant: str | None = None) -> tuple[str, str]:
    """The name of a model's only file, and that of its index if it has several."""
    suffix = f".{variant}" if variant else ""
    return f"model{suffix}.safetensors", f"model.safetensors.index{suffix}.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Error(f"preshape: cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise Error(f"preshape: cannot read {path}: it holds no JSON object")
    return value


def read_index(path: Path) -> dict[str, str]:
    """The file of each key."""
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise Error(f"preshape: cannot read {path}: it has no weight_map from keys to files")
    return files


def check_fit(key: str, place: Path, shape: Any, dtype: torch.dtype, target: torch.Tensor) -> None:
    if target.is_floating_point() and dtype != target.dtype and dtype.itemsize == 1:
        raise Error(
            f"preshape: {key} is quantised to {dtype} in {place}, and a copy would lose its "
            "scales; use a checkpoint that is not quantised"
        )
    if list(shape) != list(target.shape):
        raise Error(f"preshape: {key} is {list(shape)} in {place}, but {list(target.shape)} here")


def own_region(target: torch.Tensor) -> tuple[slice, ...]:
    """Where this rank's part of `target` lies in the whole tensor."""
    if not isinstance(target, DTensor):
        return tuple(slice(0, size) for size in target.shape)
    sizes, starts = compute_local_shape_and_global_offset(
        target.shape, target.device_mesh, target.placements
    )
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _pieces(shape: Any) -> Iterator[Any]:
    """Indices that cover a tensor of this shape, by rows."""
    if not shape:
        yield ...
        return
    rows = max(1, _PIECE_ELEMENTS // max(1, math.prod(shape[1:])))
    yield from (slice(start, start + rows) for start in range(0, shape[0], rows))


class Shards:
    """It takes the files that `from_pretrained` would: the single file, or those of the index.

    `fetch` downloads a file into the folder, and is called only for the files that are read.
    Without it, all files are checked at once, so that every rank finds a damaged one.
    """

    def __init__(
        self, folder: Path, variant: str | None = None, fetch: Callable[[str], None] | None = None
    ) -> None:
        self.folder, self._fetch = folder, fetch
        self._shapes: dict[str, dict[str, list[int]]] = {}
        single, index = file_names(variant)
        if (folder / index).exists() and not (folder / single).exists():
            self.files = read_index(folder / index)
        elif fetch or variant or (folder / single).exists():
            self.files = dict.fromkeys(self._header(single), single)
        else:
            self.files = self._loose_files()
        for key in () if fetch else self.files:
            self.shape(key)

    def shape(self, key: str) -> list[int]:
        header = self._header(self.files[key])
        if key not in header:
            raise Error(
                f"preshape: {self.folder / self.files[key]} lacks {key}, which the index puts there"
            )
        return header[key]

    def read(self, key: str) -> torch.Tensor:
        """A view of the file, whose pages are read when they are used."""
        self.shape(key)
        with self._open(self.files[key]) as file:
            return file.get_tensor(key)

    def read_into(self, key: str, target: torch.Tensor) -> None:
        check_fit(key, self.folder, self.shape(key), self.read(key).dtype, target)
        part, region = local(target).detach(), own_region(target)
        for piece in _pieces(part.shape) if part.numel() else ():
            part[piece].copy_(self.read(key)[region][piece])

    def are_equal(self, key: str, other: str) -> bool:
        return self.shape(key) == self.shape(other) and all(
            torch.equal(self.read(key)[piece], self.read(other)[piece])
            for piece in _pieces(self.shape(key))
        )

    def _loose_files(self) -> dict[str, str]:
        files: dict[str, str] = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            for key in self._header(path.name):
                if files.setdefault(key, path.name) != path.name:
                    raise Error(
                        f"preshape: both {files[key]} and {path.name} in {self.folder} hold {key}, "
                        "and no index says which is meant"
                    )
        if not files:
            raise Error(f"preshape: {self.folder} is no folder of .safetensors files")
        return files

    def _header(self, name: str) -> dict[str, list[int]]:
        if name not in self._shapes:
            if self._fetch:
                self._fetch(name)
            with self._open(name) as file:
                keys = file.keys()
                self._shapes[name] = {key: file.get_slice(key).get_shape() for key in keys}
        return self._shapes[name]

    def _open(self, name: str) -> Any:
        path = self.folder / name
        try:
            return safe_open(path, "pt")
        except FileNotFoundError:
            raise Error(f"preshape: the model's file {path} is missing") from None
        except (OSError, SafetensorError) as error:
            raise Error(
                f"preshape: cannot read {path}, which is cut short or damaged: {error}"
            ) from None
