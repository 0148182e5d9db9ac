"""Wraps Megatron's two pipeline schedules, and says which of their calls preshape must leave."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch.distributed as dist
from megatron.core import package_info
from megatron.core.pipeline_parallel import p2p_communication, schedules
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import nn

from .. import _trainers
from .._core.late.step_runner import LateRunner
from .._native import Error, call
from .host import MegatronHost

_VERSION = package_info.MAJOR, package_info.MINOR
_OLDEST, _NEWEST = (0, 16), (0, 21)
_SCHEDULES = [f"forward_backward_pipelining_{kind}_interleaving" for kind in ("with", "without")]
# No test could run these settings' transfers.
_UNTESTED = ("use_ring_exchange_p2p", "overlap_moe_expert_parallel_comm")
# What decides the order and the contents of the transfers, as Megatron defined it.
_originals: list[tuple[Any, str, Any]] = []
_runners: MutableMapping[Any, dict[int, LateRunner]] = weakref.WeakKeyDictionary()
_in_schedule = ContextVar("in_schedule", default=False)


def install() -> None:
    """Raises, having changed nothing, if preshape does not know this Megatron."""
    if not _OLDEST <= _VERSION <= _NEWEST:
        raise Error("preshape knows {}.{} to {}.{}".format(*_OLDEST, *_NEWEST))
    call("version")
    own = [(schedules, getattr(schedules, name)) for name in _SCHEDULES]
    exchange = P2PCommunicator._communicate_shapes
    own += [(p2p_communication, P2PCommunicator._communicate), (p2p_communication, exchange)]
    if any(function.__globals__ is not vars(module) for module, function in own):
        raise Error("another library has replaced its schedules or their transfers")

    @wraps(exchange)
    def tell_and_exchange(*args: Any, **kwargs: Any) -> Any:
        if not _in_schedule.get():
            _trainers.leave_alone("Megatron exchanges shapes outside the schedules that it ships")
        return exchange(*args, **kwargs)

    P2PCommunicator._communicate_shapes = tell_and_exchange
    for name in _SCHEDULES:
        setattr(schedules, name, _hosted(getattr(schedules, name), name == _SCHEDULES[0]))
    methods = vars(P2PCommunicator).items()
    _originals.extend((P2PCommunicator, name, each) for name, each in methods if callable(each))
    _originals.append((schedules, "P2PCommunicator", P2PCommunicator))
    _originals.append((schedules, "get_tensor_shapes", schedules.get_tensor_shapes))


def _hosted(schedule: Callable[..., Any], interleaved: bool) -> Callable[..., Any]:
    @wraps(schedule)
    def hosted(**arguments: Any) -> Any:
        token = _in_schedule.set(True)
        try:
            return _step(schedule, arguments, interleaved)
        finally:
            _in_schedule.reset(token)

    return hosted


def _step(schedule: Callable[..., Any], arguments: dict[str, Any], interleaved: bool) -> Any:
    overrides, given = _trainers.overrides, arguments.get("p2p_communicator")
    if overrides is None or not arguments.get("num_microbatches") or "model" not in arguments:
        return schedule(**arguments)
    is_known = given is None or isinstance(given, P2PCommunicator)
    host = MegatronHost(schedule, arguments, interleaved) if is_known else None
    # The ranks of such a pipeline cannot be reached, to agree with them on anything.
    if host is None or host.group not in dist.distributed_c10d._world.pg_map:
        unknown = type(host.group if host else given).__name__
        _trainers.leave_alone(f"Megatron communicates through a {unknown}, which is unknown")
        return schedule(**arguments)
    if os.environ.get("PRESHAPE_REHEARSAL"):
        from .._warm.late import rehearse

        rehearse(host, overrides, _obstacle(host))
    runners = _runners.setdefault(host.group, {})
    runner = runners.get(len(host.stages))
    if runner is None or runner.overrides is not overrides:
        runner = runners[len(host.stages)] = LateRunner(host, overrides)
    return runner.step(host, _obstacle(host))


def _obstacle(host: MegatronHost) -> str:
    """Why the call's transfers may not be the ones that communicator.py expects."""
    communicator, config = host.communicator, host.communicator.config
    if type(communicator) is not P2PCommunicator:
        return f"Megatron communicates through a {type(communicator).__name__}, which is unknown"
    for owner, name, original in _originals:
        if vars(owner).get(name) is not original or name in vars(communicator):
            return f"Megatron's {name} has been replaced"
    if not all(isinstance(model, nn.Module) for model in host.models):
        return "the model is not a torch.nn.Module"
    if host.arguments.get("adjust_tensor_shapes_fn") is not None:
        return "adjust_tensor_shapes_fn may change what Megatron sends"
    batches_both = host.interleaved and host.training and config.batch_p2p_comm
    if batches_both and host.group.size() == 2 and _VERSION < (0, 21):
        return "this Megatron may swap activations and gradients when 2 ranks interleave in batches"
    return next((f"{name} is not supported" for name in _UNTESTED if getattr(config, name)), "")
