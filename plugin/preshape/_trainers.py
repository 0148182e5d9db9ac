"""Watches for the trainers beside torch.distributed.pipelining, and imports none of them."""

from __future__ import annotations

import os
import sys
from functools import cache, partial, wraps
from typing import Any

from ._import_hook import after_import

MEGATRON_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
# For each pipeline that preshape has no host for: a module, a class and a method that runs a step.
_OTHERS = {
    "DeepSpeed": ("deepspeed.runtime.pipe.engine", "PipelineEngine", "_exec_schedule"),
    "Colossal-AI": ("colossalai.booster.booster", "Booster", "execute_pipeline"),
    "FairScale": ("fairscale.nn.pipe.pipe", "Pipe", "forward"),
}
_FALSE = ("", "0", "false", "off", "no")
# Values that take the place of the PRESHAPE variables; None after disable().
overrides: dict[str, str] | None = None
_told: set[str] = set()


def enable(values: dict[str, str]) -> None:
    """Follows PRESHAPE, unless `values` replaces it."""
    global overrides
    overrides = None if _setting("PRESHAPE", values) in _FALSE else values
    if overrides is not None:
        _watch()


def disable() -> None:
    global overrides
    overrides = None


def leave_alone(reason: str) -> None:
    """Warns once that a pipeline runs without preshape, or raises Error under PRESHAPE_STRICT."""
    from ._native import Error, call

    if overrides is None:
        return
    if os.environ.get("PRESHAPE_REHEARSAL"):
        raise Error(f"preshape: {reason}, so it cannot be rehearsed")
    only_watches = {_setting("PRESHAPE", each) for each in ({}, overrides)} & {"shadow", "measure"}
    if _setting("PRESHAPE_STRICT", overrides) not in _FALSE and not only_watches:
        raise Error(f"preshape: {reason} (PRESHAPE_STRICT is set)")
    if reason not in _told:
        _told.add(reason)
        text = f"{reason}; this pipeline runs without preshape"
        try:
            call("warn", text)
        except Exception:
            print(f"preshape: warning: {text}", file=sys.stderr)


def _setting(name: str, values: dict[str, str]) -> str:
    """The extension reads the settings for all else, but it may be what has failed to load."""
    return values.get(name, os.environ.get(name, "")).strip().lower()


@cache
def _watch() -> None:
    after_import(MEGATRON_SCHEDULES, _host_megatron)
    for name, (module, kind, method) in _OTHERS.items():
        reason = f"there is no support for {name}'s pipeline"
        after_import(module, partial(_tell_at_call, module, kind, method, reason))


def _host_megatron() -> None:
    try:
        from ._megatron import hooks

        hooks.install()
    except Exception as error:
        version = getattr(sys.modules.get("megatron.core.package_info"), "__version__", "")
        cause = str(error).removeprefix("preshape: ")
        for kind in ("with", "without"):
            name = f"forward_backward_pipelining_{kind}_interleaving"
            reason = f"megatron-core {version} cannot be hosted: {cause}"
            _tell_at_call(MEGATRON_SCHEDULES, "", name, reason)


def _tell_at_call(module: str, kind: str, name: str, reason: str) -> None:
    owner = getattr(sys.modules[module], kind, None) if kind else sys.modules[module]
    if (function := getattr(owner, name, None)) is None:
        return

    @wraps(function)
    def tell_and_call(*args: Any, **kwargs: Any) -> Any:
        leave_alone(reason)
        return function(*args, **kwargs)

    setattr(owner, name, tell_and_call)
