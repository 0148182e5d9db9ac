"""The control links of a process group. Python's part is to make the Store calls."""

from __future__ import annotations

import json
import math
import os
import threading
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._native import Error, call

_known: MutableMapping[Any, dict[tuple[int, ...], Links]] = weakref.WeakKeyDictionary()


class Links:
    def __init__(
        self, store: dist.Store, members: list[int], rank: int, timeout: Callable[[], float]
    ):
        """Returns when all `members` are linked. `rank` is this process's place among them."""
        self.timeout = timeout
        self.handle = call("links_open", members, rank, timeout())
        # A call to a frozen Store never returns, so they are made on a thread of their own.
        details = (self.handle, store)
        thread = threading.Thread(target=_serve, args=details, name="preshape-store", daemon=True)
        weakref.finalize(self, _close, self.handle, thread, os.getpid())
        thread.start()
        while not call("links_await", self.handle, 0.1):
            pass

    @staticmethod
    def of(group: dist.ProcessGroup, among: list[int] | None = None) -> Links:
        """`among` narrows it to those global ranks of the group."""
        members = [r for r in dist.get_process_group_ranks(group) if among is None or r in among]
        known = _known.setdefault(group, {})
        if tuple(members) not in known:
            # A Store that outlived its group would show stale keys to the next one on its port.
            store = weakref.proxy(dist.distributed_c10d._get_process_group_store(group))
            rank = members.index(dist.get_rank())
            known[tuple(members)] = Links(store, members, rank, _timeout_of(group, store.timeout))
        return known[tuple(members)]

    def exchange(self, value: Any, patience: float | None = None) -> list[Any]:
        """Returns every rank's value. It waits as long as the group would, or for `patience`."""
        seconds = min(self.timeout(), patience or math.inf)
        texts = json.loads(call("links_exchange", self.handle, json.dumps(value), seconds))
        return [json.loads(text) for text in texts]

    def abort(self, error: BaseException) -> None:
        """Stops the job on the other ranks."""
        reason = str(error).removeprefix("preshape: ").partition("\n")[0] or type(error).__name__
        call("links_abort", self.handle, reason.encode(errors="replace").decode())

    def failure(self, patience: float) -> str:
        """Why a rank has stopped the job, if one has."""
        return call("links_failure", self.handle, patience)


def _close(handle: int, thread: threading.Thread, pid: int) -> None:
    if os.getpid() == pid and thread is not threading.current_thread():
        call("links_close", handle)
        thread.join(2)
        call("links_release", handle)


def _serve(handle: int, store: dist.Store) -> None:
    reply: str | None = None
    with suppress(Error):  # The links were released while a call was under way.
        while True:
            operation, key, value = call("links_store_call", handle, reply is not None, reply or "")
            if not operation:
                return
            try:
                reply = _perform(store, operation, key, value)
            except Exception as error:  # A Store that is written in Python may raise anything.
                call("links_lose_store", handle, str(error).partition("\n")[0])
                return


def _perform(store: dist.Store, operation: str, key: str, value: str) -> str | None:
    match operation:
        case "set":
            store.set(key, value)
        case "append":
            store.append(key, value)
        case "increment":
            return str(store.add(key, 1))
        case "peek":
            return store.get(key).decode() if store.check([key]) else None
        case "delete":
            store.delete_key(key)
        case _:
            raise Error(f"preshape: the Store has no operation {operation}")
    return None


def _timeout_of(group: dist.ProcessGroup, otherwise: timedelta) -> Callable[[], float]:
    """As long as the group would wait for a transfer."""
    reference = weakref.ref(group)

    def timeout() -> float:
        held = reference()
        for device in held._device_types if held is not None else ():
            with suppress(AttributeError, RuntimeError):
                return held._get_backend(device).options._timeout.total_seconds()  # type: ignore[union-attr]
        return otherwise.total_seconds()

    return timeout
