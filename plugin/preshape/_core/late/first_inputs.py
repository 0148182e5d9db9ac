"""Shows the machine the first stage's arguments, for a trainer that reads them during the step."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from ..._live.arguments import Arguments
from .. import codec
from ..machine import Machine

# The key is the same in every step, because torch.compile guards on the keys of a module's hooks.
_KEY = -0x70726573


class FirstInputs:
    """The host sets `microbatch` to the one that the first stage will run next."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self.microbatch = machine, 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Arguments that cannot be read cost a header. If the job was stopped, a transfer says why.
        with suppress(Exception):
            given = codec.write_inputs(Arguments(args, kwargs).types)
            self._machine.call("give", self.microbatch, json.dumps(given))


class _Hook:
    """A module that is copied or pickled during the step gets a hook that does nothing."""

    def __init__(self, listener: Callable[..., None] | None = None) -> None:
        self._listener = listener

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self._listener is not None:
            self._listener(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


@contextmanager
def watching(module: nn.Module | None, listener: Callable[..., None]) -> Iterator[None]:
    """Calls `listener(args, kwargs)` before each call of `module` that is not compiled."""
    if module is None or module._compiled_call_impl is not None:
        yield
        return
    hooks, takes_keywords = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    hooks[_KEY], takes_keywords[_KEY] = _Hook(listener), True
    hooks.move_to_end(_KEY, last=False)
    try:
        yield
    finally:
        hooks.pop(_KEY, None)
        takes_keywords.pop(_KEY, None)
