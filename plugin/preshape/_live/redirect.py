"""Replaces a function of PyTorch for good, so it is only for the child process of a trace."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any


def redirect(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Also reaches the references that models took earlier, as with `from ... import name`."""
    function = getattr(owner, name)
    setattr(owner, name, replacement)
    if type(function) is types.FunctionType and not function.__closure__:
        function.__code__ = _forwarding.__code__
        function.__defaults__, function.__kwdefaults__ = None, {"_replacement": replacement}


def _forwarding(*args: Any, _replacement: Any, **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)
