"""Traces a live stage on fake tensors to learn its outputs, and leaves no trace on it."""

from __future__ import annotations

import logging
import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
    is_fake,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .._patches import Patches
from .._tensors import Layouts, Spec, describe, outputs_of
from . import parallel
from .arguments import Arguments
from .fake_mode import Address, ConstantsStayReal
from .key import modules_of
from .origin import is_platform
from .snapshot import Snapshot, fakes_kept_out, random_state_kept
from .symbols import Symbols

# Calls a module as its stage would: forward(module, args, kwargs).
Forward = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class Untraceable(Exception):
    """The message completes "stage N cannot be planned: "."""


def capture(
    stage: Any,
    forward: Forward,
    tensors: list[Spec],
    symbolic: list[list[int]],
    given: Arguments,
    shared_state: Iterable[Any],
) -> dict[str, Any]:
    """Returns the findings that pp/protocol's make_case takes.

    `tensors` describes what the stage receives and then what is in `given`; `symbolic` lists, for
    each, the dimensions to treat as symbols.
    """
    module = parallel.unwrap(stage.submod)
    symbols = Symbols()
    # By default, C++ code that asks a fake for its memory gets a null pointer.
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(
            shape_env=symbols.environment, allow_non_fake_inputs=True, static_shapes=True
        )
    layouts = Layouts(stage)
    specs = [
        {**spec, "shape": symbols.sizes(spec["shape"], dimensions)}
        for spec, dimensions in zip(tensors, symbolic, strict=True)
    ]
    split = len(specs) - len(given.call["tensors"])
    named = {spec["name"]: spec for spec in specs[split:]}

    def fake_argument(name: str, value: Any) -> Any:
        if name not in named:
            return value
        shape = named[name]["shape"]
        if not isinstance(value, torch.Tensor):
            return shape[0]
        if type(value) is not torch.Tensor and not any(isinstance(s, torch.SymInt) for s in shape):
            return mode.from_tensor(value)
        local = torch.empty(
            layouts.local_shape(named[name]), dtype=value.dtype, device=value.device
        )
        return layouts.wrap(local, named[name]).requires_grad_(value.requires_grad)

    try:
        with _isolated(module, given, mode, stage.device, shared_state):
            received = tuple(
                layouts.make(spec, torch.empty).requires_grad_(spec["requires_grad"])
                for spec in specs[:split]
            )
            args, kwargs = given.map(fake_argument)
            # Some C++ kernels take no symbolic size; their Python forms do.
            with (
                enable_python_dispatcher() if any(symbolic) else nullcontext(),
                ConstantsStayReal(),
            ):
                result = forward(module, received + args, kwargs)
            outputs = [_output(i, item, symbols) for i, item in enumerate(outputs_of(result))]
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(_explain(error)) from error
    return {**symbols.findings(), "outputs": outputs}


@contextmanager
def _isolated(
    module: nn.Module, given: Arguments, mode: Any, device: Any, shared_state: Iterable[Any]
) -> Iterator[None]:
    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if is_fake(tensor):
            return tensor
        result = mode.from_tensor(tensor, static_shapes=True)
        for name, value in vars(tensor).items():
            vars(result).setdefault(name, value)
        return result

    with ExitStack() as stack:
        stack.enter_context(random_state_kept(torch.device(device)))
        stack.enter_context(fakes_kept_out(shared_state))
        stack.enter_context(_quiet())
        stack.enter_context(Patches()).set(FakeTensor, "data_ptr", Address.of)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.callback(Snapshot(given.args, given.kwargs).restore)
        snapshot = Snapshot(module)
        stack.callback(snapshot.restore)
        with mode:
            parallel.emulate_sharding(modules_of(module), torch.empty)
        snapshot.replace_tensors(fake)
        with mode:
            yield


@contextmanager
def _quiet() -> Iterator[None]:
    """The real step repeats the model's warnings, and a failed trace gets one line of ours."""
    names = (
        "_subclasses.fake_tensor",
        "fx.experimental.symbolic_shapes",
        "fx.experimental.recording",
    )
    loggers = [logging.getLogger(f"torch.{name}") for name in names]
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in loggers:
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        yield


def _output(index: int, value: Any, symbols: Symbols) -> Spec:
    if not isinstance(value, torch.Tensor):
        raise Untraceable(f"its output {index} is a {type(value).__name__}, not a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise Untraceable(f"its output {index} is not a dense tensor")
    spec = describe(value)
    spec["shape"] = [symbols.text(size) for size in spec["shape"]]
    if None in spec["shape"]:
        raise Untraceable(
            f"the size of its output {index} in dimension {spec['shape'].index(None)} depends on "
            "tensor values; pad it to a fixed size, or split the model elsewhere"
        )
    return {**spec, "name": f"output{index}"}


def _explain(error: Exception) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [item for item in frames if not is_platform(item[0].f_globals.get("__name__"))]
    frame, line = (own or frames)[-1]
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        cause = "Python code here depends on tensor values, which a trace does not have"
    else:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    return (
        f"{os.path.basename(frame.f_code.co_filename)}:{line}, in {frame.f_code.co_name}: {cause}"
    )
