"""Checks a stage's real outputs before they are sent."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

import torch

from .._native import call
from .._patches import Patches
from .._tensors import Layouts, describe, outputs_of, parse
from .adapters import Metas


def signature(metas: Metas) -> str:
    """PyTorch's own record of a stage's outputs, as a signature that allows any gradient."""
    return json.dumps(
        [
            {"shape": shape, "dtype": str(dtype).removeprefix("torch."), "gradient": True}
            for shape, dtype in metas or ()
        ]
    )


def compare_supplied(stage: Any, planned: str, supplied: Metas) -> str:
    layouts = Layouts(stage)
    local = [(layouts.local_shape(spec), getattr(torch, spec["dtype"])) for spec in parse(planned)]
    fault = call("guard", stage.stage_index, signature(local), signature(supplied))
    return fault.replace("the stage returned", "the trainer supplied")


class Guard:
    """Checks one stage for one step, and calls `on_fault` with the message if an output differs."""

    def __init__(
        self,
        stage: Any,
        expected: Callable[[int], str],
        on_fault: Callable[[str], None],
        patches: Patches,
        local: bool = False,
    ) -> None:
        """`expected` gives a microbatch's signature: with `local`, of this rank's shards."""
        self.seconds = 0.0
        self._stage, self._expected, self._on_fault, self._local = stage, expected, on_fault, local
        self._forward = stage.forward_one_chunk
        patches.set(stage, "forward_one_chunk", self._forward_and_check)

    def _forward_and_check(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        result = self._forward(fwd_chunk_id, *args, **kwargs)
        began = time.perf_counter()
        if fault := self._fault(self._expected(fwd_chunk_id), outputs_of(result)):
            self._on_fault(fault)
        self.seconds += time.perf_counter() - began
        return result

    def _fault(self, expected: str, outputs: tuple[Any, ...]) -> str:
        index, specs = self._stage.stage_index, []
        for number, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor):
                return f"boundary {index}: output {number} is a {type(output).__name__}"
            spec = describe(getattr(output, "_local_tensor", output) if self._local else output)
            spec["requires_grad"] = spec["requires_grad"] and self._stage.has_backward
            specs.append(spec)
        return call("guard", index, expected, json.dumps(specs))
