"""Traces a live stage on fake tensors to learn its outputs.

This wrecks the stage and much else, so it is only for a child process.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves

from .._core.host import Stage
from .._native import Error
from .._nesting import Flat, Structure, flatten, unflatten
from .._tensors import Layouts, TensorType, type_of
from . import parallel
from .arguments import Arguments
from .fake_mode import Address, ConstantsStayReal
from .key import modules_of
from .origin import is_platform
from .snapshot import Snapshot
from .stand_ins import StandIns
from .symbols import Symbols


@dataclass(frozen=True)
class Request:
    received: Sequence[TensorType]
    structure: Structure
    given: Arguments
    # For each received tensor, given tensor and integer: the dimensions to treat as symbols.
    symbolic: Sequence[Sequence[int]]
    training: bool = True
    # The last stage is traced only for the sizes inside it, and may return anything.
    is_last: bool = False


def failure(reason: str, value_dependent: bool = False, external: bool = False) -> dict[str, Any]:
    return {"failure": reason, "value_dependent": value_dependent, "external": external}


def trace(stage: Stage, request: Request) -> dict[str, Any]:
    """Returns the findings that pp/protocol's make_case takes, or a failure."""
    try:
        return _trace(stage, request)
    except Error as error:
        return failure(str(error).removeprefix("preshape: "))
    except Exception as error:
        return failure(_explain(error), external=isinstance(error, MemoryError))


def _trace(stage: Stage, request: Request) -> dict[str, Any]:
    module, given, symbols = parallel.unwrap(stage.module), request.given, Symbols()
    # By default, C++ code that asks a fake for its memory gets a null pointer.
    torch._functorch.config.fake_tensor_allow_unsafe_data_ptr_access = False
    FakeTensor.data_ptr = Address.of
    torch.compiler.set_stance("force_eager")
    torch.set_autocast_cache_enabled(False)
    fakes = FakeTensorMode(
        shape_env=symbols.environment, allow_non_fake_inputs=True, static_shapes=True
    )
    constants = ConstantsStayReal()
    stand_ins = StandIns(fakes, constants, torch.device(stage.device))
    layouts = Layouts(stage, {})
    named = given.tensors | given.integers
    signature = [
        each._replace(shape=symbols.sizes(each.shape, dimensions))
        for each, dimensions in zip(
            [*request.received, *named.values()], request.symbolic, strict=True
        )
    ]
    named = dict(zip(named, signature[len(request.received) :], strict=True))

    def make(each: TensorType) -> torch.Tensor:
        return layouts.wrap(layouts.local(each), each).requires_grad_(each.gradient)

    def fake_argument(name: str, value: Any) -> Any:
        if name not in named:
            return value
        if name in given.integers:
            return named[name].shape[0]
        sized = any(isinstance(size, torch.SymInt) for size in named[name].shape)
        if type(value) is not torch.Tensor and not sized:
            return stand_ins.fake(value)
        if sharding := named[name].sharding:
            layouts.remember(value, sharding)
        return make(named[name])

    with fakes, stand_ins:
        parallel.emulate_sharding(modules_of(module), torch.empty)
    Snapshot(module).replace_tensors(stand_ins.fake)
    with fakes, stand_ins:
        received = [make(each) for each in signature[: len(request.received)]]
        args, kwargs = given.map(fake_argument)
    args = unflatten(Flat(received, request.structure)) + args
    inner = _note_sizes() if any(request.symbolic) else {}
    # Some C++ kernels take no symbolic size; their Python forms do.
    dispatcher = enable_python_dispatcher() if any(request.symbolic) else nullcontext()
    with fakes, stand_ins, dispatcher, constants:
        result = stage.run(module, args, kwargs)
        flat = Flat(()) if request.is_last else flatten(result, tracing=True)

    outputs = []
    for index, tensor in enumerate(flat.tensors):
        each = type_of(tensor, request.training)
        shape = tuple(symbols.text(size) for size in each.shape)
        if None in shape:
            where = f"output {index} in dimension {shape.index(None)}"
            return failure(f"the size of its {where} depends on tensor values", True)
        outputs.append({**each._replace(shape=shape).to_json(), "name": f"output{index}"})
    findings = {**symbols.findings(), "outputs": outputs, "nesting": flat.structure.nesting}
    findings["inner"] = sorted({symbols.text(size) for size in inner.values()} - {None}, key=str)
    return findings


def _note_sizes() -> dict[Any, torch.SymInt]:
    """Gathers the symbolic sizes that any module is called with from now on."""
    found: dict[Any, torch.SymInt] = {}
    call = nn.Module.__call__

    def noting(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            for size in leaf.shape if isinstance(leaf, torch.Tensor) else (leaf,):
                if isinstance(size, torch.SymInt):
                    found[size.node.expr] = size
        return call(module, *args, **kwargs)

    nn.Module.__call__ = noting
    return found


def _explain(error: Exception) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [item for item in frames if not is_platform(item[0].f_globals.get("__name__"))]
    frame, line = (own or frames)[-1]
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        cause = "Python code here depends on tensor values, which a trace does not have"
    elif isinstance(error, PermissionError):
        cause = "a trace may not write a file, open a connection or start a process"
    else:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    where = f"{os.path.basename(frame.f_code.co_filename)}:{line}, in {frame.f_code.co_name}"
    return f"{where}: {cause}".encode(errors="replace").decode()
