"""What is kept about a stage's module from one schedule to the next."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import MutableMapping
from typing import Literal

import torch
from torch import nn

from ..._live.key import modules_of
from ..._native import call

Dynamism = Literal["hinted", "automatic", "never", "always"]
# The function of Dynamo's that takes the hints.
BUILDER, FUNCTION = "torch._dynamo.variables.builder", "process_automatic_dynamic"


def takes_hints() -> bool:
    return hasattr(sys.modules.get(BUILDER), FUNCTION)


class CompileHistory:
    """`handle` names pp/protocol's class of the same name."""

    def __init__(self, module: nn.Module) -> None:
        self.handle = call("history_open")
        self.dynamism: Dynamism = "hinted" if takes_hints() else "automatic"
        modules = modules_of(module)
        parameters = (each for item in modules for each in item._parameters.values())
        self.lazy_tensors = list(filter(nn.parameter.is_lazy, parameters))
        self.compiled = any(
            item._compiled_call_impl is not None
            or hasattr(item.forward, "_torchdynamo_orig_callable")
            or isinstance(item, torch._dynamo.OptimizedModule)
            for item in modules
        )
        weakref.finalize(self, _close, self.handle, os.getpid())


def _close(handle: int, pid: int) -> None:
    if os.getpid() == pid:
        call("history_close", handle)


_known: MutableMapping[nn.Module, CompileHistory] = weakref.WeakKeyDictionary()


def history_of(module: nn.Module, keep: bool = True) -> CompileHistory:
    if (history := _known.get(module)) is None:
        history = CompileHistory(module)
        if keep:
            _known[module] = history
    return history
