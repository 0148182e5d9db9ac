"""Converts between Python's types and the JSON of pp/protocol/json.h."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from .._live.arguments import ArgumentTypes
from .._nesting import PLAIN_TUPLE, Structure
from .._tensors import TensorType

Route = Literal["as is", "padded", "out of band", "redistributed"]


class Payload(NamedTuple):
    """What crosses a boundary for one microbatch, without the tensors' contents."""

    signature: Sequence[TensorType]
    structure: Structure = PLAIN_TUPLE


class Crossing(NamedTuple):
    """The receives that were posted, what was really sent, and how each tensor travels."""

    posted: list[TensorType]
    actual: Payload
    routes: list[Route]


def write_signature(signature: Sequence[TensorType] | None) -> list[dict[str, Any]] | None:
    return None if signature is None else [each.to_json() for each in signature]


def payload_text(payload: Payload) -> str:
    signature, (nesting, values) = payload
    fields = {"tensors": write_signature(signature), "nesting": nesting}
    return json.dumps(fields | {"values": json.dumps(values)} if values else fields)


def read_payload(fields: dict[str, Any]) -> Payload:
    structure = Structure(fields["nesting"], json.loads(fields.get("values", "[]")))
    return Payload([TensorType.from_json(each) for each in fields["tensors"]], structure)


def read_crossing(text: str) -> Crossing:
    fields = json.loads(text)
    posted = [TensorType.from_json(each) for each in fields["posted"]]
    return Crossing(posted, read_payload(fields["actual"]), fields["routes"])


@lru_cache(maxsize=64)
def read_receives(text: str) -> tuple[bool, tuple[TensorType, ...]]:
    alike, tensors = json.loads(text)
    return alike, tuple(map(TensorType.from_json, tensors))


def write_inputs(given: ArgumentTypes) -> dict[str, Any]:
    # The other arguments are the user's data, so only their digest is kept.
    digest = hashlib.blake2b(given.context.encode(errors="replace"), digest_size=7).hexdigest()
    tensors = [
        {**each.to_json(), "name": name.encode(errors="replace").decode(), "gradient": False}
        for name, each in (given.tensors | given.integers).items()
    ]
    context = str(int(digest, 16)) if given.context else ""
    return {"tensors": tensors, "context": context, "integers": len(given.integers)}
