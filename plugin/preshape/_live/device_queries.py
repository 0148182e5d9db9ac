"""Answers what a model asks `torch.cuda` in a trace, whose child process cannot use the device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from .redirect import redirect

# The trainer's process asks these once. They neither wait for the device nor allocate on it.
_QUESTIONS = (
    "current_device",
    "current_device_index",
    "device_count",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "is_available",
    "is_initialized",
)
# These act on the device, or count its memory, and so have nothing to do in a trace.
_ACTIONS = ("empty_cache", "reset_peak_memory_stats", "set_device", "set_stream", "synchronize")
_COUNTERS = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")
_HANDLES = ("Event", "Stream", "current_stream", "default_stream")
_CONTEXTS = ("device", "device_index", "device_of", "stream")


class _Idle:
    """Stands in for a stream, an event, or a context that selects a stream or a device."""

    device, cuda_stream = torch.device("cpu"), 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> _Idle:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Idle)

    def __hash__(self) -> int:
        return 0

    def query(self) -> bool:
        return True

    def record(self, *_: Any, **__: Any) -> _Idle:
        return self

    record_event = synchronize = wait = wait_event = wait_stream = record


def ask_device(device: torch.device | str) -> None:
    """Call it before the fork, so that the child inherits the answers."""
    _answers(torch.device(device))


@cache
def _answers(device: torch.device) -> dict[tuple[Any, str], Any]:
    answers: dict[tuple[Any, str], Any] = {}
    for module in _modules_of(device):
        for name in _QUESTIONS:
            # If the device cannot answer, the model's own call fails in the same way.
            with suppress(Exception):
                answers[module, name] = getattr(module, name)()
    return answers


def answer_for_device(device: torch.device) -> None:
    """Changes this process for good."""
    for (module, name), answer in _answers(device).items():
        redirect(module, name, _constant(answer))
    replacements: dict[str, Any] = dict.fromkeys(_HANDLES + _CONTEXTS, _Idle)
    replacements |= dict.fromkeys(_ACTIONS, _constant(None))
    replacements |= dict.fromkeys(_COUNTERS, _constant(0))
    replacements["is_current_stream_capturing"] = _constant(False)
    for module in _modules_of(device):
        torch.Tensor.record_stream = _constant(None)
        for name in replacements.keys() & vars(module).keys():
            redirect(module, name, replacements[name])


def _modules_of(device: torch.device) -> list[Any]:
    is_accelerator = device.type not in ("cpu", "meta") and hasattr(torch, device.type)
    return [getattr(torch, device.type), torch.accelerator] if is_accelerator else []


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value
