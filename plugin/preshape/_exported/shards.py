"""The safetensors files that make up one model, read a few megabytes at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from .._native import Error
from .fitting import check_fit, own_region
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


def _pieces(shape: Any) -> Iterator[Any]:
    """Indices that cover a tensor of this shape, by rows."""
    if not shape:
        yield ...
        return
    rows = max(1, _PIECE_ELEMENTS // max(1, math.prod(shape[1:])))
    yield from (slice(start, start + rows) for start in range(0, shape[0], rows))


class Shards:
    """It takes the files that `from_pretrained` would: the one that the config names, or else the
    single file, or else those of the index. A folder with none of these counts whole.

    `fetch` downloads a file into the folder, and is called only for the files that are read.
    """

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        variant: str | None = None,
        fetch: Callable[[str], None] | None = None,
    ) -> None:
        self.folder, self._fetch = folder, fetch
        # The file of each key, and the further files that hold it where no index decides.
        self.files: dict[str, str] = {}
        self._duplicates: dict[str, list[str]] = {}
        self._shapes: dict[str, dict[str, list[int]]] = {}
        single, index = file_names(variant)
        name = config.get("transformers_weights")
        if not name and (folder / index).exists() and not (folder / single).exists():
            name = index
        if name and name.endswith(".json"):
            if fetch:
                fetch(name)
            self.files = read_index(folder / name)
        elif name or fetch or variant or (folder / single).exists():
            self.files = dict.fromkeys(self._header(name or single), name or single)
        else:
            self._add(folder.glob("*.safetensors"))
        if not self.files:
            raise Error(f"preshape: {folder} is no folder of .safetensors files")

    def add_other_files(self) -> None:
        """Takes the keys that are still lacking from files that are no variant of the model."""
        paths = self.folder.glob("*.safetensors")
        self._add(path for path in paths if not path.name.startswith(("model.", "model-")))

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
        view = self._view(self.files[key], key)
        for other in self._duplicates.pop(key, ()):
            second = self._view(other, key)
            if view.dtype != second.dtype or not torch.equal(view, second):
                raise Error(
                    f"preshape: both {self.files[key]} and {other} in {self.folder} hold {key}, "
                    "with different values, and no index says which is meant"
                )
        return view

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

    def _add(self, paths: Iterable[Path]) -> None:
        known = set(self.files)
        for path in sorted(paths):
            for key in self._header(path.name).keys() - known:
                if self.files.setdefault(key, path.name) != path.name:
                    self._duplicates.setdefault(key, []).append(path.name)

    def _view(self, name: str, key: str) -> torch.Tensor:
        with self._open(name) as file:
            return file.get_tensor(key)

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
