"""The step machine of pp/protocol, in Python's types. plugin/ops/step_ops.cpp is the other side."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .._live.arguments import Arguments
from .._native import call
from .._nesting import Flat
from .._tensors import TensorType
from . import words
from .links import Links
from .words import Payload

Activation = IntEnum("Activation", "OFF ON SHADOW MEASURE", start=0)
Priming = IntEnum("Priming", "AUTO ALWAYS NEVER", start=0)
Mode = IntEnum("Mode", "PLANNED SHADOW FALLBACK STOCK", start=0)
Route = IntEnum("Route", "AS_IS PADDED PARCEL REDISTRIBUTED", start=0)
_JOINED, _READY, _RECEIVES, _ARRIVAL, _FINISHED, _BEGIN, _SEND, _ABANDON, _BIND, _TIMEOUT = range(
    10
)
_WAIT, _DESCRIBE, _TRACE, _COLLECT, _CONNECT, _PRIME = range(1, 7)
FORWARD, BACKWARD = 0, 1
# A stage's index, a direction and a microbatch.
Hop = tuple[int, int, int]


@dataclass(frozen=True)
class Settings:
    activation: int
    prime: int
    has_plan: bool
    report: str
    strict: bool
    cache_dir: str
    bundle: str
    varying_dims: list[int]

    @staticmethod
    def read(overrides: dict[str, str]) -> Settings:
        return Settings(**json.loads(call("settings", json.dumps(overrides))))


@dataclass
class StageStep:
    index: int
    given: list[Arguments]
    condition: int
    warmth: int
    dynamism: int
    declared: list[TensorType] | None = None
    stock_outputs: list[TensorType] | None = None
    slow_at_first: bool = False
    compiled: bool = False
    stock_probes: bool = False
    has_sample: bool = False


@dataclass(frozen=True)
class Describe:
    stage: int


@dataclass(frozen=True)
class Trace:
    stage: int
    microbatch: int
    effects: bool
    received: Payload
    symbolic: list[tuple[int, ...]]


@dataclass(frozen=True)
class Collect:
    stage: int
    seconds: float


@dataclass(frozen=True)
class Connect:
    pass


@dataclass(frozen=True)
class Cue:
    reads_ranges: bool
    # For each microbatch.
    dynamic: list[tuple[int, ...]]


@dataclass(frozen=True)
class Rehearsal:
    stage: int
    microbatch: int
    alone: bool
    received: Payload
    values: tuple[int, ...]


@dataclass(frozen=True)
class Prime:
    opening: bool
    cues: dict[int, Cue]
    rehearsals: list[Rehearsal]


Action = Describe | Trace | Collect | Connect | Prime
Perform = Callable[[Action], None]


class Crossing(NamedTuple):
    posted: list[TensorType]
    actual: Payload
    routes: list[int]


def _read_prime(reply: Iterator[int]) -> Prime:
    prime = Prime(next(reply) == 1, {}, [])
    for _ in range(next(reply)):
        stage, reads_ranges, count = next(reply), next(reply) == 1, next(reply)
        prime.cues[stage] = Cue(reads_ranges, [words.read_list(reply) for _ in range(count)])
    for stage in reply:
        head = stage, next(reply), next(reply) == 1
        prime.rehearsals.append(Rehearsal(*head, words.read_payload(reply), words.read_list(reply)))
    return prime


def _read_action(code: int, reply: Iterator[int]) -> Action:
    if code == _DESCRIBE:
        return Describe(next(reply))
    if code == _COLLECT:
        return Collect(next(reply), next(reply) / 1e3)
    if code == _PRIME:
        return _read_prime(reply)
    if code == _TRACE:
        head = next(reply), next(reply), next(reply) == 1, words.read_payload(reply)
        return Trace(*head, [tuple(next(reply) for _ in range(count)) for count in reply])
    return Connect()


def _read_crossing(reply: Iterator[int]) -> Crossing | None:
    if not next(reply):
        return None
    return Crossing(words.read_tensors(reply), words.read_payload(reply), list(reply))


def _close(handle: int, pid: int) -> None:
    if os.getpid() == pid:
        call("machine_ask", handle, "close", "")


class Machine:
    """Each method that takes `perform` calls it with every action on the way to its result."""

    def __init__(self, links: Links, setup: dict[str, Any]) -> None:
        self.links = links
        self.handle = call("machine_open", links.handle, json.dumps(setup))
        # Most microbatches are like the one before, whose words are kept.
        self._last_sent: tuple[Sequence[TensorType] | None, list[int]] = None, []
        weakref.finalize(self, _close, self.handle, os.getpid())

    def ask(self, what: str, fields: Any = None) -> str:
        return call("machine_ask", self.handle, what, json.dumps(fields))

    def join(self) -> Mode:
        return Mode(next(self._reach([_JOINED], lambda _: None)))

    def bind(self, microbatches: list[list[list[int]]]) -> None:
        request = [_BIND, len(microbatches)]
        for shapes in microbatches:
            request += [len(shapes), *(word for shape in shapes for word in (len(shape), *shape))]
        call("machine_step", self.handle, request)

    def begin(
        self, training: bool, count: int, captured: bool, stages: list[StageStep], perform: Perform
    ) -> bool:
        """Returns whether preshape carries the step's tensors."""
        request = [_BEGIN, int(training), count, int(captured), len(stages)]
        for stage in stages:
            request += (stage.index, stage.condition, stage.warmth, stage.dynamism)
            request += map(
                int, (stage.slow_at_first, stage.compiled, stage.stock_probes, stage.has_sample)
            )
            for kinds in (stage.declared, stage.stock_outputs):
                request += [0] if kinds is None else [1, *words.tensors(kinds)]
            given = (
                stage.given[:1] if all(map(stage.given[0].is_like, stage.given)) else stage.given
            )
            request.append(len(given))
            for each in given:
                request += words.inputs(each)
        call("machine_step", self.handle, request)
        return next(self._reach([_READY], perform)) == 1

    def receives(self, hop: Hop, perform: Perform) -> tuple[bool, list[TensorType]]:
        """Whether the answer holds for all the step's microbatches, and what to post."""
        reply = self._reach([_RECEIVES, *hop], perform)
        return next(reply) == 1, words.read_tensors(reply)

    def arrival(self, hop: Hop, perform: Perform) -> Crossing | None:
        """None if the receives hold just what they were posted for."""
        return _read_crossing(self._reach([_ARRIVAL, *hop], perform))

    def send(self, hop: Hop, kinds: Sequence[TensorType], form: Flat) -> Crossing | None:
        """None if the tensors travel just as they are."""
        last, payload = self._last_sent
        if form.nesting or kinds != last:
            payload = words.payload(kinds, form)
            self._last_sent = None if form.nesting else kinds, payload
        reply = call("machine_step", self.handle, [_SEND, *hop, *payload])
        return _read_crossing(iter(reply[1:])) if reply[1] else None

    def send_parcel(self, hop: Hop, data: torch.Tensor) -> None:
        call("machine_parcel", self.handle, hop, True, data)

    def take_parcel(self, hop: Hop, size: int) -> torch.Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        call("machine_parcel", self.handle, hop, False, data)
        return data

    def finish(self, perform: Perform) -> None:
        self._reach([_FINISHED], perform)

    def abandon(self) -> None:
        call("machine_step", self.handle, [_ABANDON])

    def _reach(self, request: list[int], perform: Perform) -> Iterator[int]:
        while True:
            reply = iter(call("machine_step", self.handle, request))
            code = next(reply)
            if code == 0:
                return reply
            if code == _WAIT:
                # A trainer may change its group's time-out between steps.
                call("machine_step", self.handle, [_TIMEOUT, int(self.links.timeout() * 1e3)])
            else:
                perform(_read_action(code, reply))
