"""What a step that may compile does beside its work: it tells the compiler which sizes vary, and
notes the range of the integers that a stage receives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._live.dynamic import DynamicSizes
from .._live.prime import holds_integers
from .._patches import Patches
from .machine import Cue, Machine
from .warmth import Warmth, warmth_of


def install(
    cues: dict[int, Cue], stages: dict[int, Any], machine: Machine, patches: Patches
) -> None:
    dynamic = DynamicSizes(patches)
    for index, cue in cues.items():
        stage = stages[index]
        patches.set(
            stage,
            "forward_one_chunk",
            partial(_forward, stage.forward_one_chunk, dynamic, cue, warmth_of(stage.submod)),
        )
        if cue.reads_ranges:
            retrieve = partial(_retrieve, stage._retrieve_recv_activations, machine, index)
            patches.set(stage, "_retrieve_recv_activations", retrieve)


def _forward(
    forward: Callable[..., Any],
    dynamic: DynamicSizes,
    cue: Cue,
    warmth: Warmth,
    fwd_chunk_id: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # They stay in force for the loss, which may be compiled too.
    dynamic.cue(cue.dynamic[fwd_chunk_id], warmth.note)
    return forward(fwd_chunk_id, *args, **kwargs)


def _retrieve(
    retrieve: Callable[[int], Any], machine: Machine, index: int, fwd_chunk_id: int
) -> Any:
    tensors = retrieve(fwd_chunk_id)
    local = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
    integers = [tensor for tensor in local if holds_integers(tensor.dtype)]
    if fwd_chunk_id == 0 and integers and all(tensor.numel() for tensor in integers):
        ranges = [_range(t) if holds_integers(t.dtype) else [0, 0] for t in local]
        machine.ask("ranges", {"stage": index, "ranges": ranges})
    return tensors


def _range(tensor: torch.Tensor) -> list[int]:
    return torch.stack(tensor.long().aminmax()).tolist()
