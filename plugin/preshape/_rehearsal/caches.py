"""Sends the compile caches to the staging folder of a bundle, and remembers where they belong."""

from __future__ import annotations

import os

from .._bundle import VARIABLES, compile_caches
from .task import current

# What the variables said before they were replaced.
_asked: dict[str, str | None] = {}


def stage_compile_caches() -> None:
    """Call it again once the trainer has had its chance to set the variables."""
    if staging := current().staging:
        for part, name in VARIABLES.items():
            if os.environ.get(name) != (folder := f"{staging}/{part}"):
                _asked[name], os.environ[name] = os.environ.get(name), folder


def homes() -> dict[str, str]:
    return compile_caches({name: value for name, value in _asked.items() if value})
