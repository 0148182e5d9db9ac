"""A step's data as lists of integers. plugin/ops/words.h has the grammar."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

import torch

from .._live.arguments import Arguments
from .._native import call
from .._nesting import Flat, pack, unpack
from .._tensors import DTYPE_NUMBERS, DTYPES, Sharding, TensorType


class Payload(NamedTuple):
    kinds: Sequence[TensorType]
    # How they are nested; it has no tensors.
    form: Flat = Flat(())


@cache
def _number(text: str) -> int:
    return call("number_of", text.encode(errors="replace").decode())


@cache
def _text(number: int) -> str:
    return call("text_of", number)


@cache
def _sharding_number(sharding: Sharding) -> int:
    return _number(json.dumps(TensorType((), torch.bool, False, sharding).to_json()))


@cache
def _sharding(number: int) -> Sharding:
    fields = json.loads(_text(number))["sharding"]
    return Sharding(*(tuple(fields[name]) for name in Sharding._fields))


@lru_cache(maxsize=256)
def _tensor(kind: TensorType) -> tuple[int, ...]:
    shape, dtype, gradient, sharding = kind
    number = 0 if sharding is None else _sharding_number(sharding)
    return DTYPE_NUMBERS[dtype], int(gradient), number, len(shape), *shape


def tensors(kinds: Sequence[TensorType]) -> list[int]:
    words = [len(kinds)]
    for kind in kinds:
        words += _tensor(kind)
    return words


def payload(kinds: Sequence[TensorType], form: Flat) -> list[int]:
    values = pack(form.values)
    return [*tensors(kinds), _number(form.nesting), len(values), *values]


@lru_cache(maxsize=16)
def _digest(text: str) -> int:
    return int.from_bytes(
        hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest(), "big"
    )


def inputs(given: Arguments) -> list[int]:
    # Only a digest of the other arguments is kept, since they are the user's data.
    context = _digest(given.context) if given.context else 0
    words = [context, len(given.integers), len(given.tensors) + len(given.integers)]
    for named in (given.tensors, given.integers):
        for name, kind in named.items():
            words += (_number(name), *_tensor(kind))
    return words


def read_list(words: Iterator[int]) -> tuple[int, ...]:
    return tuple(islice(words, next(words)))


def read_tensors(words: Iterator[int]) -> list[TensorType]:
    kinds = []
    for _ in range(next(words)):
        dtype, gradient, sharding, rank = islice(words, 4)
        shape = tuple(islice(words, rank))
        kinds.append(
            TensorType(
                shape, DTYPES[dtype], gradient == 1, _sharding(sharding) if sharding else None
            )
        )
    return kinds


def read_payload(words: Iterator[int]) -> Payload:
    return Payload(read_tensors(words), Flat((), _text(next(words)), unpack(read_list(words))))
