"""Puts a model into a folder so that the folder always holds a whole one, the old or the new."""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .._exported.shards import file_names, read_index
from .._native import Error

SINGLE, INDEX = file_names()
_DRAFTS = ".preshape-draft"
_SHARD = re.compile(r"model-([0-9a-f]{8}-)?\d{5}-of-\d{5}\.safetensors")


def begin(folder: Path) -> Path:
    """Makes an empty folder inside `folder`, and removes what a killed save has left there."""
    discard(folder)
    draft = folder / _DRAFTS / uuid.uuid4().hex[:8]
    draft.mkdir(parents=True)
    return draft


def discard(folder: Path) -> None:
    """Files that are still links into the drafts become plain files, with the same contents."""
    for path in list(folder.iterdir()) if (folder / _DRAFTS).exists() else ():
        if path.is_symlink() and path.readlink().parts[0] == _DRAFTS:
            if path.exists():
                path.resolve().replace(path)
            else:
                path.unlink()
    shutil.rmtree(folder / _DRAFTS, ignore_errors=True)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish_files(draft: Path, folder: Path, last: str, removed: Sequence[str] = ()) -> None:
    """Moves the draft's files into the folder. The new weights take effect with the `last` one, or
    once those that are `removed` have gone."""
    names = sorted(os.listdir(draft), key=lambda name: name == last)
    for name in names:
        flush(draft / name)
    # Under a new config the old weights would be wrong, or would not load.
    if any(
        (folder / name).exists() and (folder / name).read_bytes() != (draft / name).read_bytes()
        for name in names[:-1]
    ):
        with suppress(OSError):  # Not every file system has links.
            _switch_together(draft, folder, [*names, *removed])
    for name in names:
        (draft / name).replace(folder / name)
    for name in removed:
        (folder / name).unlink(missing_ok=True)
    flush(folder)


def _switch_together(draft: Path, folder: Path, names: list[str]) -> None:
    """Turns each file into a link that leads through one more link, and redirects that one."""
    drafts = draft.parent

    def link(path: Path, target: str) -> None:
        (drafts / "link").symlink_to(target)
        (drafts / "link").replace(path)

    (old := drafts / "old").mkdir()
    for name in names:
        if (folder / name).exists():
            os.link((folder / name).resolve(), old / name)
    link(drafts / "current", old.name)
    for name in names:
        link(folder / name, f"{_DRAFTS}/current/{name}")
    link(drafts / "current", draft.name)


def publish_shards(draft: Path, folder: Path, shards: dict[str, list[str]], size: int) -> None:
    """`shards` has the keys of each of the draft's files, and `size` the bytes of all tensors.

    The new shards go beside the old ones, under other names. One rename of the index then switches
    from the old model to the new, and only after that are the old shards removed.
    """
    # These include what a killed save has left.
    old = set(filter(_SHARD.fullmatch, os.listdir(folder)))
    with suppress(Error):
        old.update(read_index(folder / INDEX).values())
    names = [f"model-{at:05}-of-{len(shards):05}.safetensors" for at in range(1, len(shards) + 1)]
    if old.intersection(names):
        names = [name.replace("model-", f"model-{draft.name}-") for name in names]
    files: dict[str, str] = {}
    for name, (written, keys) in zip(names, shards.items(), strict=True):
        (draft / written).rename(folder / name)
        files |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (draft / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    # A single file outranks an index, so it is the old model for as long as it exists.
    publish_files(draft, folder, INDEX, [SINGLE])
    for name in old:
        if name == Path(name).name and name.endswith(".safetensors"):
            (folder / name).unlink(missing_ok=True)
