"""The compile caches in a rehearsal: where they are filled, and what their keys have in common."""

from __future__ import annotations

import os
import sys

import torch

from .._bundle import VARIABLES, compile_caches
from .task import current, publish

_CODECACHE = "torch._inductor.codecache"
# What the variables said before they were replaced.
_asked: dict[str, str | None] = {}


def stage_compile_caches() -> None:
    """Points the compile caches at the folder that becomes the bundle. It is called again at the
    first step, because the trainer may have set the variables itself."""
    if staging := current().staging:
        for part, name in VARIABLES.items():
            if os.environ.get(name) != (folder := f"{staging}/{part}"):
                _asked[name], os.environ[name] = os.environ.get(name), folder


def homes() -> dict[str, str]:
    return compile_caches({name: value for name, value in _asked.items() if value})


def allow_changes(preshape_cache: str) -> None:
    """Names the folders in which the launcher is not to divert changes to existing files."""
    # Inductor keeps its precompiled headers in its default folder, whatever the variable says.
    folders = [preshape_cache, *compile_caches(os.environ).values(), compile_caches({})["inductor"]]
    names = b"".join(os.fsencode(os.path.realpath(folder)) + b"\0" for folder in folders)
    (current().folder.parent / f"caches-{os.getpgid(0)}").write_bytes(names)


def hand_hashes_on() -> None:
    """Saves Inductor's hashes of PyTorch and Triton, so that later stages need not compute them."""
    if (codecache := sys.modules.get(_CODECACHE)) and hasattr(codecache, "triton_key"):
        publish(current().folder.parent / "hashes", (codecache.torch_key(), codecache.triton_key()))


def take_hashes_over() -> None:
    path = current().folder.parent / "hashes"
    if (codecache := sys.modules.get(_CODECACHE)) and path.exists():
        of_torch, of_triton = torch.load(path)
        vars(codecache)["triton_key"] = lambda: of_triton
        codecache.torch_key.clear()
        codecache.torch_key.set(of_torch)
