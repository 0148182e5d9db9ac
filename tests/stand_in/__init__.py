"""STAND-INS for a GPU and for NCCL, both named "standin". The C++ files say how far they go."""

import importlib
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist

NAME = "standin"


@cache
def native():
    sys.path.append(str(Path(__file__).parents[2] / "build" / "dev" / "lib"))
    return importlib.import_module("preshape_stand_in")


def _capability(device=None):
    torch.accelerator.current_stream()  # Like CUDA's answer, this fails in a forked child.
    return 9, 0


def install():
    """For good, so only in a rank's own process."""
    torch.utils.rename_privateuse1_backend(NAME)
    module = ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_capability=_capability,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        set_device=lambda device: None,
        is_current_stream_capturing=native().is_capturing,
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        stream=lambda stream: stream,
        Stream=torch.Stream,
        Event=torch.Event,
        # Its random kernels are the CPU's, and so is their state.
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    torch._register_device_module(NAME, module)
    dist.Backend.register_backend(NAME, native().Backend, devices=[NAME])


@contextmanager
def capture():
    native().set_capturing(True)
    try:
        yield
    finally:
        native().set_capturing(False)
