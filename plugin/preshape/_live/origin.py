"""Says whose code a module is: PyTorch's, Python's, an installed library's or the user's."""

from __future__ import annotations

import sys
from functools import cache


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@cache
def is_platform(module: object) -> bool:
    """Such code is identified by a version number, and its state is not the model's."""
    package = package_of(module)
    if package in ("torch", "numpy", "sympy", "triton", "preshape"):
        return True
    if package not in sys.stdlib_module_names:
        return False
    # A user's file may share a name with one of the standard library, such as profile.py.
    path = getattr(sys.modules.get(package), "__file__", None)
    return path is None or path.startswith((sys.base_prefix, sys.base_exec_prefix))


@cache
def is_library(module: object) -> bool:
    path = getattr(sys.modules.get(package_of(module)), "__file__", None) or ""
    return "site-packages" in path or "dist-packages" in path
