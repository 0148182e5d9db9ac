"""The functions that trainers call."""

from __future__ import annotations

import argparse
import dataclasses
import operator
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _trainers
from ._native import Error

if TYPE_CHECKING:
    import torch

    from ._pipelining.attachment import Attachment
    from ._plan import Plan

    Sample: TypeAlias = torch.Tensor | Sequence[torch.Tensor]

_OPTIONS = {
    "plan": "use this plan file and trace nothing",
    "save_plan": "write the plan to this file after the first step",
    "cache_dir": "where traced shapes are kept",
    "bundle": "start from this bundle of `preshape warm`, which holds executable code",
    "fixed_shapes": "input shapes never change: send no notes after step 1",
    "prime": "warm all stages up at once: auto, 1 or 0",
    "varying_dims": "dimensions of the first input whose size will vary, such as 1",
    "strict": "fail if a stage cannot be traced",
    "log": "spdlog level",
    "report": "folder for each rank's timings and counters",
}
_SWITCHES = ("fixed_shapes", "strict")


def runtime() -> Any:
    """The module `hooks`; None, after a warning, on a PyTorch that lacks a part that it needs."""
    import torch

    try:
        from ._pipelining import hooks

        hooks.check_schedules()
    except Exception as error:
        reason = f"preshape: PyTorch {torch.__version__} is not one that preshape knows ({error})"
        if os.environ.get("PRESHAPE_STRICT", "").strip().lower() in ("1", "true", "on", "yes"):
            raise Error(f"{reason} (PRESHAPE_STRICT is set)") from error
        warnings.warn(f"{reason}; the warm-up round is used instead", stacklevel=2)
        return None
    return hooks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds --preshape and the --preshape-* flags, which override the PRESHAPE variables."""
    group = parser.add_argument_group("preshape")
    group.add_argument(
        "--preshape", action=argparse.BooleanOptionalAction, help="skip the warm-up round"
    )
    for name, text in _OPTIONS.items():
        flag = "--preshape-" + name.replace("_", "-")
        if name in _SWITCHES:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            group.add_argument(flag, metavar=name.split("_")[-1].upper(), help=text)


def enable(args: argparse.Namespace | None = None, **options: Any) -> None:
    """Takes over the start-up of every pipeline schedule in this process.

    With `args` from `add_arguments`, the flag decides, or else PRESHAPE. Without, preshape is on.
    The keywords are the flags' names: `plan`, `save_plan`, `cache_dir`, `bundle`, `fixed_shapes`,
    `prime`, `varying_dims`, `strict`, `log` and `report`. `plan` may also be a `Plan`.
    """
    for name in options.keys() - _OPTIONS.keys():
        raise TypeError(f"enable() has no option {name!r}; it has {', '.join(_OPTIONS)}")
    values = {name: getattr(args, f"preshape_{name}", None) for name in _OPTIONS} | options
    plan = values.pop("plan")
    named = {f"PRESHAPE_{name.upper()}": value for name, value in values.items()}
    named["PRESHAPE"] = True if args is None else getattr(args, "preshape", None)
    overrides = {name: str(value) for name, value in named.items() if value is not None}
    if (hooks := runtime()) is not None:
        hooks.enable(_with_plan(hooks.Setup(overrides), plan))
    _trainers.enable(overrides)


def disable() -> None:
    """Undoes `enable`, or PRESHAPE=1. Call it on every rank, between steps."""
    if (hooks := runtime()) is not None:
        hooks.disable()
    _trainers.disable()


def attach(
    schedule: Any,
    plan: Plan | str | os.PathLike[str] | None = None,
    prime_inputs: Sample | Mapping[int, Sample] | None = None,
) -> Attachment:
    """Takes over the start-up of one schedule, and leaves other schedules to PyTorch.

    Without `plan`, preshape finds the shapes itself. `prime_inputs` is a valid sample of what this
    rank's stage receives, or a mapping from stage index to such a sample. Without one, on a cold
    start, a stage that receives integers is primed only after the stage before it. The result can
    be checkpointed.
    """
    from ._pipelining import hooks

    return hooks.attach(schedule, _with_plan(hooks.Setup({}), plan), prime_inputs)


def bind(schedule: Any, input_shapes: Sequence[Any]) -> None:
    """Declares the next step's shapes, so that it sends no notes. Call it on every rank.

    `input_shapes` has one shape for each tensor that the first stage's rank will pass to `step`:
    positional ones, then keywords in alphabetical order. The batch is split along dimension 0. For
    microbatches that are split in another way, give one such list for each microbatch.
    """
    hooks = runtime()
    attachment = hooks and hooks.attachment_of(schedule)
    if attachment is not None:
        attachment._bind(_microbatch_shapes(input_shapes, schedule._n_microbatches))


def _with_plan(options: Any, plan: Any) -> Any:
    if isinstance(plan, str | os.PathLike):
        options.overrides["PRESHAPE_PLAN"] = os.fspath(plan)
    elif plan is not None:
        return dataclasses.replace(options, plan=plan.to_json())
    return options


def _microbatch_shapes(shapes: Sequence[Any], count: int) -> list[list[list[int]]]:
    def sizes(shape: Any) -> list[int]:
        values = [operator.index(size) for size in shape]
        if any(size < 0 for size in values):
            raise Error(f"preshape: bind() was given the negative size in {values}")
        return values

    try:
        if any(isinstance(item, Sequence) for shape in shapes for item in shape):
            if len(shapes) != count:
                raise Error(f"preshape: bind() was given {len(shapes)} of {count} microbatches")
            return [[sizes(shape) for shape in microbatch] for microbatch in shapes]
        whole = [sizes(shape) for shape in shapes]
    except TypeError:
        raise Error(
            f"preshape: bind() takes a list of shapes, such as [(8, 2048)], but got {shapes!r}"
        ) from None
    return [
        [[(shape[0] + count - 1 - index) // count, *shape[1:]] if shape else [] for shape in whole]
        for index in range(count)
    ]
