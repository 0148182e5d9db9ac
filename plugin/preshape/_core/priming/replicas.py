"""Keeps the ranks that hold the same stages in step while they prime."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..._live import parallel
from ..._live.key import modules_of
from ..._native import Error
from ..host import Stage
from ..links import Links

# A rank whose call has failed waits for the others this long, plus the time that the call took.
_PATIENCE_SECONDS = 10.0


def _collectives(groups: Sequence[dist.ProcessGroup]) -> list[int | None]:
    """How many operations each group has run; None for a back end that does not count them."""
    counts: list[int | None] = [None] * len(groups)
    for number, group in enumerate(groups):
        with suppress(RuntimeError):
            counts[number] = group._get_sequence_number_for_group()
    return counts


class Replicas:
    """The ranks with which FSDP, DDP or tensor parallelism shares these stages."""

    def __init__(
        self, stages: Sequence[Stage], training: bool, groups: Sequence[dist.ProcessGroup] = ()
    ) -> None:
        """`groups` are those that the trainer knows of, and that the modules do not show."""
        modules = [module for stage in stages for module in modules_of(stage.module)]
        self._groups = parallel.peer_groups(modules, training) + [g for g in groups if g.size() > 1]
        known = dist.distributed_c10d._world.pg_map
        self._others = [g for g in list(known) if g.size() > 1 and g not in self._groups]
        self._counts = _collectives(self._others)
        self._groups = [group for group in self._groups if dist.get_backend(group) != "fake"]

    def gather(self, text: str) -> list[str]:
        """The distinct texts of all replicas."""
        texts = [text]
        for group in self._groups:
            texts = sorted(set().union(*Links.of(group).exchange(texts)))
        return texts

    def used_other_groups(self) -> bool:
        """Whether this rank has since communicated with ranks that `gather` does not reach."""
        return _collectives(self._others) != self._counts

    def call(self, work: Callable[[], None]) -> str | None:
        """Runs `work`, as all replicas do, and returns why it failed on any of them.

        Raises Error if a failure has left their collectives out of step.
        """
        began, before, failure = time.monotonic(), _collectives(self._groups), None
        try:
            work()
        except Exception as error:
            cause = str(error).removeprefix("preshape: ").strip().partition("\n")[0]
            failure = f"{type(error).__name__}: {cause}".encode(errors="replace").decode()
        # A replica that has not failed may be waiting in a collective, and never answer.
        patience = _PATIENCE_SECONDS + time.monotonic() - began if failure else None
        for group, start, end in zip(self._groups, before, _collectives(self._groups), strict=True):
            progress = failure if start is None or end is None else end - start
            try:
                outcomes = Links.of(group).exchange([failure, progress], patience)
            except Error:
                if failure is None:
                    raise
                raise self._stop(failure) from None
            failure = next((each for each, _ in outcomes if each is not None), None)
            if failure is not None and any(each != progress for _, each in outcomes):
                raise self._stop(failure)
        return failure

    def _stop(self, failure: str) -> Error:
        error = Error(
            f"preshape: priming failed between two of a stage's collectives ({failure}); "
            "PRESHAPE_PRIME=0 turns priming off"
        )
        for group in self._groups:
            Links.of(group).abort(error)
        return error


@contextmanager
def no_collectives() -> Iterator[list[str]]:
    """Makes this thread's collectives raise before they start, and yields the names of those.

    Every kind of collective, compiled or not, ends in an operator of the c10d namespace.
    """
    thread, refused = threading.get_ident(), list[str]()
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def guard(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # A backward pass on a device runs on autograd's own thread.
        if threading.get_ident() != thread and torch._C._current_graph_task_id() < 0:
            return operator.redispatch(keys & later_keys, *args, **kwargs)
        refused.append(operator.name())
        raise Error(f"preshape: it runs {operator.name()}, and the other ranks are not priming")

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and "." not in name:
                operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                library.impl(operator, partial(guard, operator), "BackendSelect", with_keyset=True)
        yield refused
