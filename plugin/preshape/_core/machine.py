"""The step machine of pp/protocol, in Python's types. It calls plugin/ops/machine_ops.cpp."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, cast

import torch

from .._native import call
from .._tensors import TensorType
from . import codec
from .actions import Action, Wait, read_action
from .codec import Crossing, Payload
from .links import Links

Activation = Literal["off", "on", "shadow", "measure"]
StepMode = Literal["planned", "shadow", "fallback", "stock"]
# A stage's index, whether the tensors are gradients, and a microbatch.
Hop = tuple[int, bool, int]
Perform = Callable[[Action], None]
_ACTION = '{"action"'


@dataclass(frozen=True)
class Settings:
    """Those of pp/protocol's Settings that Python needs."""

    activation: Activation
    has_plan: bool
    report: str
    strict: bool
    forces_priming: bool
    cache_dir: str
    bundle: str
    varying_dims: list[int]

    @staticmethod
    def read(overrides: dict[str, str]) -> Settings:
        return Settings(**json.loads(call("settings", json.dumps(overrides))))


@dataclass(frozen=True)
class Setup:
    """The fields of pp/protocol's Setup that a host chooses."""

    # Values that take the place of environment variables, by the variables' names.
    overrides: dict[str, str] = field(default_factory=dict)
    # A plan as JSON text.
    plan: str | None = None
    obstacle: str = ""
    allows_headers: bool = True
    compiles: bool = False
    rehearsed_stage: int | None = None
    late_inputs: bool = False


def _close(handle: int, pid: int) -> None:
    if os.getpid() == pid:
        call("machine_close", handle)


class Machine:
    """A method that takes `perform` calls it with every action on the way to its result."""

    def __init__(self, links: Links, stage_ranks: list[int], setup: Setup) -> None:
        self.links = links
        fields = asdict(setup) | {"stage_ranks": stage_ranks, "timeout": links.timeout()}
        self.handle = call("machine_open", links.handle, json.dumps(fields))
        # Most microbatches are like the one before, whose text is kept.
        self._sent: tuple[Payload | None, str] = None, ""
        weakref.finalize(self, _close, self.handle, os.getpid())

    def call(self, verb: str, *arguments: Any) -> Any:
        """Calls the operator machine_<verb> on this machine."""
        return call(f"machine_{verb}", self.handle, *arguments)

    def join(self) -> StepMode:
        return cast(StepMode, self._pursue(self.call("join"), lambda _: None, "join"))

    def begin(self, step: str, perform: Perform) -> bool:
        """Returns whether preshape moves the step's tensors."""
        return self._pursue(call("machine_begin", self.handle, step), perform, "start") == "carries"

    def receives(self, hop: Hop, perform: Perform) -> tuple[bool, Sequence[TensorType]]:
        """Returns whether the answer holds for all the step's microbatches, and what to post."""
        reply = call("machine_receives", self.handle, *hop)
        return codec.read_receives(self._pursue(reply, perform, "receives", *hop))

    def arrival(self, hop: Hop, perform: Perform) -> Crossing | None:
        """Returns None if the receives hold just what they were posted for."""
        reply = call("machine_arrival", self.handle, *hop)
        reply = reply and self._pursue(reply, perform, "arrival", *hop)
        return codec.read_crossing(reply) if reply else None

    def send(self, hop: Hop, payload: Payload) -> Crossing | None:
        """Returns None if the tensors travel just as they are."""
        last, text = self._sent
        # Values such as 1 and True are equal, but have different texts.
        if payload != last or payload.structure.values:
            self._sent = _, text = payload, codec.payload_text(payload)
        reply = call("machine_send", self.handle, *hop, text)
        return codec.read_crossing(reply) if reply else None

    def take_out_of_band(self, hop: Hop, size: int) -> torch.Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.call("take_out_of_band", *hop, data)
        return data

    def finish(self, perform: Perform) -> None:
        self._pursue(call("machine_finish", self.handle), perform, "finish")

    def _pursue(self, reply: str, perform: Perform, verb: str, *arguments: Any) -> str:
        while reply.startswith(_ACTION):
            action = read_action(json.loads(reply))
            if isinstance(action, Wait):
                # A trainer may change its group's time-out between steps.
                self.call("set_timeout", self.links.timeout())
            else:
                perform(action)
            reply = self.call(verb, *arguments)
        return reply
