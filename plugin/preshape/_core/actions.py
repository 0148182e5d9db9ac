"""What the step machine can ask for. pp/protocol/step.h documents each action and its fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .codec import Payload, read_payload


@dataclass(frozen=True)
class Wait:
    pass


@dataclass(frozen=True)
class Describe:
    stage: int


@dataclass(frozen=True)
class Trace:
    stage: int
    microbatch: int
    received: Payload
    symbolic: list[list[int]]
    background: bool


@dataclass(frozen=True)
class Collect:
    stage: int
    seconds: float


@dataclass(frozen=True)
class Connect:
    pass


@dataclass(frozen=True)
class Compare:
    text: str


@dataclass(frozen=True)
class CompileHint:
    stage: int
    dynamic: list[list[int]]
    reads_ranges: bool


@dataclass(frozen=True)
class Prime:
    stage: int
    microbatch: int
    received: Payload | None
    integers: list[int]
    uses_sample: bool
    replaces_probe: bool
    forced: bool
    with_replicas: bool
    restores: bool


@dataclass(frozen=True)
class FinishPriming:
    pass


@dataclass(frozen=True)
class Restore:
    pass


Action = (
    Wait
    | Describe
    | Trace
    | Collect
    | Connect
    | Compare
    | CompileHint
    | Prime
    | FinishPriming
    | Restore
)
_BY_NAME = {kind.__name__: kind for kind in Action.__args__}


def read_action(fields: dict[str, Any]) -> Action:
    if fields.get("received"):
        fields["received"] = read_payload(fields["received"])
    return _BY_NAME[fields.pop("action")](**fields)
