"""What the job's ranks do together, so that a failure on one is an error on all, not a hang."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .._native import Error, call

T = TypeVar("T")


def is_alone() -> bool:
    """Whether the other ranks are only pretended, as they are in `preshape warm`."""
    return dist.get_backend() == "fake"


def is_leader() -> bool:
    return dist.get_rank() == 0 or is_alone()


def say(message: str) -> None:
    if is_leader():
        call("info", message)


def summary(error: BaseException) -> str:
    """The first line of another library's error."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line}"


def gathered(value: T) -> list[T]:
    if is_alone():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_every_rank(work: Callable[[], T]) -> T:
    """Returns this rank's result, once the work has succeeded on all."""
    try:
        result = work()
    except Exception as error:
        own = f"preshape: rank {dist.get_rank()} failed with {summary(error)}"
        gathered(str(error) if isinstance(error, Error) else own)
        raise
    for message in filter(None, gathered("")):
        raise Error(message)
    return result


def on_leader(work: Callable[[], T]) -> T:
    """Rank 0 does the work, and every rank gets its result."""
    result: list[Any] = [on_every_rank(work if is_leader() else lambda: None)]
    if not is_alone():
        dist.broadcast_object_list(result, src=0)
    return result[0]
