"""Performs the Store calls of pp/protocol's Channel, one Channel for each process group."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._native import Error, call

_SET, _APPEND, _INCREMENT, _PEEK, _WAIT, _DELETE, _SLEEP = range(7)
_channels: MutableMapping[Any, dict[tuple[int, ...], Channel]] = weakref.WeakKeyDictionary()


class Channel:
    def __init__(self, store: Any, members: list[int], rank: int, timeout: timedelta) -> None:
        self.members, self.rank = members, rank
        # The time spent blocked on other ranks.
        self.waited = 0.0
        self._store, self._timeout = store, timeout
        self.handle = call("channel_open", members, rank, timeout.total_seconds())
        weakref.finalize(self, call, "channel_close", self.handle).atexit = False

    @staticmethod
    def of(group: dist.ProcessGroup, among: list[int] | None = None) -> Channel:
        """`among` narrows it to those global ranks of the group."""
        members = [r for r in dist.get_process_group_ranks(group) if among is None or r in among]
        known = _channels.setdefault(group, {})
        if tuple(members) not in known:
            # A Store that outlived its group would show stale keys to the next one on its port.
            store = weakref.proxy(dist.distributed_c10d._get_process_group_store(group))
            rank = members.index(dist.get_rank())
            known[tuple(members)] = Channel(store, members, rank, _timeout_of(group, store))
        return known[tuple(members)]

    def run(self) -> None:
        """Completes whatever has begun."""
        reply: str | None = None
        while True:
            operation, key, value = call(
                "channel_next", self.handle, reply is not None, reply or ""
            )
            if operation < 0:
                return
            try:
                reply = self._perform(operation, key, value)
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                raise Error(
                    "preshape: the job's Store stopped answering; its host, rank 0 unless the "
                    f"launcher holds it, has probably died ({cause})"
                ) from error

    def vote(self, answers: list[bool], phase: str) -> list[bool]:
        """For each question, whether every rank answered yes."""
        bits = sum(answer << index for index, answer in enumerate(answers))
        call("channel_vote", self.handle, bits, phase)
        self.run()
        bits = call("channel_unanimous", self.handle)
        return [bool(bits >> index & 1) for index in range(len(answers))]

    def roll_call(self, phase: str) -> None:
        """After a failure that all live ranks see at about one time: names the others."""
        self._timeout = min(self._timeout, timedelta(seconds=2))
        self.vote([], phase)

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """Tells the other ranks about a failure that only this one sees."""
        try:
            yield
        except Exception as error:
            self.abort(str(error).partition("\n")[0] or type(error).__name__)
            raise

    def abort(self, reason: str) -> None:
        call("channel_abort", self.handle, reason.removeprefix("preshape: "))
        with suppress(Error):
            self.run()

    def peer_abort(self) -> Error | None:
        call("channel_check", self.handle)
        try:
            self.run()
        except Error as error:
            return None if error.__cause__ else error
        return None

    def _perform(self, operation: int, key: str, value: str) -> str | None:
        store = self._store
        if operation == _SET:
            store.set(key, value)
        elif operation == _APPEND:
            store.append(key, value)
        elif operation == _INCREMENT:
            return str(store.add(key, 1))
        elif operation == _DELETE:
            store.delete_key(key)
        elif operation == _PEEK:
            return store.get(key).decode() if store.check([key]) else None
        else:
            began = time.perf_counter()
            try:
                if operation == _SLEEP:
                    time.sleep(int(value) / 1e6)
                    return None
                store.wait([key], self._timeout)
            except RuntimeError:
                # A lost connection raises here too, and then again from the next call.
                store.check([key])
                return None
            finally:
                self.waited += time.perf_counter() - began
            return store.get(key).decode()
        return None


def _timeout_of(group: dist.ProcessGroup, store: Any) -> timedelta:
    """As long as the group would wait for a transfer."""
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):
            return group._get_backend(device).options._timeout
    return store.timeout
