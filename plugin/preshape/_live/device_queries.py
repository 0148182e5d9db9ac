"""Answers what a model asks `torch.cuda` in a trace, whose child process cannot use the device."""

from __future__ import annotations

from collections import defaultdict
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
_SEEDINGS = ("manual_seed", "manual_seed_all", "set_rng_state")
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
    replacements |= dict.fromkeys(_ACTIONS + _SEEDINGS, _constant(None))
    replacements |= dict.fromkeys(_COUNTERS, _constant(0))
    replacements["is_current_stream_capturing"] = _constant(False)
    replacements["memory_stats"] = lambda *_, **__: defaultdict(int)
    replacements["get_rng_state"] = lambda *_, **__: torch.zeros(16, dtype=torch.uint8)
    for module in _modules_of(device):
        torch.Tensor.record_stream = _constant(None)
        properties = _answers(device).get((module, "get_device_properties"))
        replacements["mem_get_info"] = _constant((getattr(properties, "total_memory", 0),) * 2)
        for name in ("Event", "Stream"):
            _make_idle(vars(module).get(name))
        for name in replacements.keys() & vars(module).keys():
            redirect(module, name, replacements[name])
        # A stand-in's device is the CPU, so torch.get_device_module gives the model torch.cpu.
        for name in (*_QUESTIONS, *replacements, "is_bf16_supported"):
            if hasattr(module, name):
                vars(torch.cpu).setdefault(name, getattr(module, name))


def _make_idle(kind: Any) -> None:
    """Reaches the streams and events that a model made before the trace, or that it makes from a
    class that it imported."""
    with suppress(TypeError, AttributeError):  # The class is written in C, or the device has none.
        kind.__new__ = lambda *_, **__: _Idle()
        for name, method in vars(_Idle).items():
            if callable(method) and not name.startswith("_"):
                setattr(kind, name, method)


def _modules_of(device: torch.device) -> list[Any]:
    is_accelerator = device.type not in ("cpu", "meta") and hasattr(torch, device.type)
    return [getattr(torch, device.type), torch.accelerator] if is_accelerator else []


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value
