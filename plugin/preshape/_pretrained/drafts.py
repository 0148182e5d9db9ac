"""Puts a model into a folder so that the folder always holds a whole one, the old or the new."""

from __future__ import annotations

import json
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from .._exported.shards import file_names, read_index
from .._native import Error

SINGLE, INDEX = file_names()
_DRAFTS = ".preshape-draft"


def begin(folder: Path) -> Path:
    """Makes an empty folder inside `folder`, and removes what a killed save has left there."""
    discard(folder)
    draft = folder / _DRAFTS / uuid.uuid4().hex[:8]
    draft.mkdir(parents=True)
    return draft


def discard(folder: Path) -> None:
    shutil.rmtree(folder / _DRAFTS, ignore_errors=True)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish_files(draft: Path, folder: Path, last: str) -> None:
    """Moves the draft's files into the folder. The new weights take effect with the `last` one."""
    paths = sorted(draft.iterdir(), key=lambda path: path.name == last)
    for path in paths:
        flush(path)
    for path in paths:
        path.replace(folder / path.name)
    flush(folder)


def publish_shards(draft: Path, folder: Path, shards: dict[str, list[str]], size: int) -> None:
    """`shards` has the keys of each of the draft's files, and `size` the bytes of all tensors.

    The new shards go beside the old ones, under other names. One rename of the index then switches
    from the old model to the new, and only after that are the old shards removed.
    """
    old: set[str] = set()
    with suppress(Error):
        old = set(read_index(folder / INDEX).values())
    names = [f"model-{at:05}-of-{len(shards):05}.safetensors" for at in range(1, len(shards) + 1)]
    if any((folder / name).exists() for name in names):
        names = [name.replace("model-", f"model-{draft.name}-") for name in names]
    files: dict[str, str] = {}
    for name, (written, keys) in zip(names, shards.items(), strict=True):
        (draft / written).rename(folder / name)
        files |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (draft / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    publish_files(draft, folder, INDEX)
    # A single file outranks an index, so it is the old model for as long as it exists.
    for name in [SINGLE, *(old - set(names))]:
        if name == Path(name).name and name.endswith(".safetensors"):
            (folder / name).unlink(missing_ok=True)
