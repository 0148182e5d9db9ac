"""A bundle: the caches that `preshape warm` filled, as one zip file. docs/warm.md has the format.

`python -m preshape._bundle ORDER` packs one, and imports no PyTorch.
"""

from __future__ import annotations

import getpass
import json
import os
import platform
import re
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any

from ._import_hook import after_import

VARIABLES = {"inductor": "TORCHINDUCTOR_CACHE_DIR", "triton": "TRITON_CACHE_DIR"}
_FORMAT, _VERSION, _MANIFEST = "preshape-bundle", 1, "manifest.json"
_MAX_BYTES, _MAX_MANIFEST_BYTES = 1 << 34, 1 << 16
_LOCK_SECONDS = 300
# Each bundle and set of folders that this process has dealt with.
_seen: set[tuple[str, ...]] = set()
# The bundles whose use is still to be reported, each with whether this rank speaks for its host.
_unreported: list[tuple[str, bool]] = []


class _Miss(Exception):
    """The bundle is sound, but for another job."""


def compile_caches(variables: Mapping[str, str]) -> dict[str, str]:
    """Where Inductor and Triton look. Importing them to ask would fix their settings too early."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    defaults = {
        "inductor": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        "triton": Path(os.environ.get("TRITON_HOME", "~")).expanduser() / ".triton/cache",
    }
    return {
        part: os.path.abspath(variables.get(name) or defaults[part])
        for part, name in VARIABLES.items()
    }


def facts_of(device: str) -> dict[str, str]:
    """What compiled code depends on, beyond the keys of the caches."""
    import torch

    from ._native import call

    facts = {"preshape": call("version"), "PyTorch": torch.__version__}
    facts |= {"Python": ".".join(platform.python_version_tuple()[:2]), "the kind of device": device}
    with suppress(metadata.PackageNotFoundError):
        facts["Triton"] = metadata.version("triton")
    if device == "cpu":
        # Kernels are built for the very processor.
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = found[1] if found else platform.machine()
        name += f", {torch.backends.cpu.get_cpu_capability()}"
    else:
        name = getattr(torch.get_device_module(device), "get_device_name", str)()
    return facts | {"the device": name}


def use_in_job(settings: Any, device: str) -> None:
    """Uses the bundle that the settings name, if any. The first rank of each host reports on it."""
    if settings.bundle:
        rank = sys.modules["torch.distributed"].get_rank()
        use(
            settings.bundle,
            device,
            settings.cache_dir,
            os.environ.get("LOCAL_RANK", str(rank)) == "0",
        )


def use(path: str, device: str, cache_dir: str, speaks: bool) -> None:
    """Unpacks the bundle into this process's caches. A failure costs only a warning."""
    from ._native import call

    homes = compile_caches(os.environ) | {"preshape": cache_dir}
    if (key := (path, *homes.values())) in _seen:
        return
    _seen.add(key)
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = _manifest(archive)
            ours = facts_of(device)
            for name, theirs in manifest["facts"].items():
                if theirs != ours.get(name):
                    raise _Miss(
                        f"it was made for {name} {theirs}, and this job has {ours.get(name)}"
                    )
            _unpack(archive, manifest, homes)
            if any(name.startswith("triton/") for name in archive.namelist()):
                # Otherwise Inductor moves Triton's cache into its own.
                os.environ.setdefault(VARIABLES["triton"], homes["triton"])
        skip_needless_headers()
        _unreported.append((path, speaks))
    except Exception as error:
        what = "is a miss" if isinstance(error, _Miss) else "cannot be used"
        text = f"the bundle {path} {what}, so the job starts without it: {error}"
        call("warn" if speaks else "debug", _printable(text))


def report_use() -> None:
    """Call it after each step. After the first, one rank of each host says how the bundle served,
    and so does any other rank that had to compile."""
    while _unreported:
        from ._native import call

        path, speaks = _unreported.pop()
        hits, misses, bypasses = compile_cache_counts()
        total, rank = hits + misses + bypasses, sys.modules["torch.distributed"].get_rank()
        outcome = f"{hits} of its {total} compiles hit" if total else "Inductor compiled nothing"
        text = f"rank {rank} used the bundle {path}; {outcome}"
        call("info" if speaks or hits < total else "debug", _printable(text))


def compile_cache_counts() -> list[int]:
    """How many graphs of this process hit Inductor's cache, missed it, and could not use it."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    counts = dynamo.counters["inductor"] if dynamo else {}
    return [counts.get(f"fxgraph_cache_{outcome}", 0) for outcome in ("hit", "miss", "bypass")]


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def skip_needless_headers() -> None:
    """Inductor precompiles its C++ header before it looks for a kernel, outside its cache folder.
    That takes seconds on a new host, and serves nothing while it only loads a cached graph."""

    def patch() -> None:
        from torch._inductor import codecache
        from torch._inductor.virtualized import NullHandler, V

        build = getattr(codecache, "_precompile_header", None)

        def when_compiling(*args: Any, **kwargs: Any) -> Any:
            return None if isinstance(V.graph, NullHandler) or not build else build(*args, **kwargs)

        codecache._precompile_header = when_compiling

    after_import("torch._inductor.codecache", patch)


def _manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    if (
        _MANIFEST not in archive.namelist()
        or archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_BYTES
    ):
        raise ValueError("it is not from `preshape warm --output`")
    manifest = json.loads(archive.read(_MANIFEST))
    if (manifest["format"], manifest["version"]) != (_FORMAT, _VERSION):
        raise _Miss(
            f"it has format version {manifest['version']}, and this release reads {_VERSION}"
        )
    return manifest


def _members(archive: zipfile.ZipFile) -> dict[str, list[zipfile.ZipInfo]]:
    """Groups the files by cache, and checks that no name leads out of its folder."""
    parts: dict[str, list[zipfile.ZipInfo]] = {part: [] for part in (*VARIABLES, "preshape")}
    for member in archive.infolist():
        names = PurePosixPath(member.filename).parts
        if member.filename == _MANIFEST or member.is_dir():
            continue
        if len(names) < 2 or names[0] not in parts or ".." in names:
            raise ValueError(f"its member {member.filename} lies outside the caches")
        parts[names[0]].append(member)
    if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
        raise ValueError(f"it unpacks to more than {_MAX_BYTES >> 30} GiB")
    return parts


def _unpack(
    archive: zipfile.ZipFile, manifest: Any, homes: dict[str, str], replace: bool = False
) -> None:
    from filelock import FileLock

    parts, checked = _members(archive), False
    for part, members in parts.items():
        if not members:
            continue
        home = Path(homes[part])
        done = home / f".preshape-bundle-{uuid.UUID(manifest['id']).hex}"
        # preshape's own entries may have been evicted since, and are few.
        if done.exists() and part != "preshape":
            continue
        home.mkdir(0o700, parents=True, exist_ok=True)
        if part == "preshape":
            _extract(archive, members, home, manifest, replace)
            continue
        with FileLock(f"{done}.lock", _LOCK_SECONDS):
            if done.exists():
                continue
            if not checked and (damaged := archive.testzip()):
                raise ValueError(f"its member {damaged} is damaged")
            checked = True
            _extract(archive, members, home, manifest, replace)
            done.touch()


def _extract(
    archive: zipfile.ZipFile,
    members: list[zipfile.ZipInfo],
    home: Path,
    manifest: Any,
    replace: bool,
) -> None:
    for member in members:
        part, *names = PurePosixPath(member.filename).parts
        target = home.joinpath(*names)
        if target.exists() and not replace:
            continue
        data = archive.read(member)
        if target.name.startswith("__grp__"):  # Triton lists a kernel's files by their whole paths.
            old, new = (
                json.dumps(str(p))[1:-1].encode() for p in (f"{manifest['staging']}/{part}", home)
            )
            data = data.replace(old, new)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _pack(staging: str, draft: str, facts: dict[str, str], homes: list[dict[str, str]]) -> None:
    manifest = {"format": _FORMAT, "version": _VERSION, "id": uuid.uuid4().hex}
    manifest |= {"facts": facts, "staging": staging}
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=2))
        for path in sorted(Path(staging).rglob("*")):
            if path.is_file() and path.suffix != ".lock":
                archive.write(path, path.relative_to(staging))
    with zipfile.ZipFile(draft) as archive:
        for each in homes:
            _unpack(archive, manifest, each, replace=True)


if __name__ == "__main__":
    _pack(**json.loads(Path(sys.argv[1]).read_text()))
