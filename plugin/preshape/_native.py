"""Loads the LibTorch extension, which holds preshape's logic, and calls into it."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import torch

import preshape


class Error(RuntimeError):
    """Bad input, or a pipeline that does not match its plan. The message names the cause."""

    __module__ = "preshape"


def library_path() -> Path:
    # An editable install keeps the extension apart from the sources; __path__ lists both.
    for folder in preshape.__path__:
        path = Path(folder, "libpreshape_ops.so")
        if path.exists():
            return path
    raise Error("preshape: libpreshape_ops.so is missing from the package; reinstall preshape")


@cache
def _operator(name: str) -> Any:
    if not hasattr(torch.ops.preshape, name):
        if torch.__version__ < "2.10.0a0":
            raise Error(f"preshape: needs PyTorch 2.10 or later, but found {torch.__version__}")
        torch.ops.load_library(str(library_path()))
    overload = getattr(torch.ops.preshape, name).default
    return getattr(overload, "_op", overload)


def call(name: str, *arguments: Any) -> Any:
    """Calls torch.ops.preshape.<name>, and turns its failures into Error."""
    operator = _operator(name)
    try:
        return operator(*arguments)
    except RuntimeError as error:
        raise Error(f"preshape: {error}") from None
