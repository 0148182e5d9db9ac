"""What all ranks do together after their first agreement: vote with peers, connect and prime."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .._live import parallel
from .._live.arguments import Arguments
from .._live.key import modules_of
from .._native import Error, call
from .._tensors import describe, outputs_of, parse
from . import adapters
from .channel import Channel


class Peers:
    """The ranks of other pipelines with which this rank's stages run collectives.

    They must all probe or all not, and all prime or all not, or those collectives would hang.
    """

    def __init__(self, stages: list[Any], training: bool) -> None:
        modules = [module for stage in stages for module in modules_of(stage.submod)]
        self._groups = parallel.peer_groups(modules, training)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def all(self, *answers: bool) -> list[bool]:
        bits = sum(answer << index for index, answer in enumerate(answers))
        for group in self._groups:
            bits = Channel.of(group).vote(bits, "vote of the ranks that share a stage")
        return [bool(bits >> index & 1) for index in range(len(answers))]


class Primer:
    def __init__(self, policy: str, samples: Any, adapter: adapters.ShapeExchangeAdapter) -> None:
        self._policy, self._samples, self._adapter = policy, samples, adapter

    def wants(self, stage: Any) -> bool:
        if self._policy != "auto":
            return self._policy == "always"
        from .._live.prime import is_worthwhile

        return is_worthwhile(stage)

    def prepare(
        self, stage: Any, received: str, given: Arguments, schedule: Any, step: Mapping[str, Any]
    ) -> Callable[[], None] | None:
        """Returns the priming run, or None if this stage is not to be primed."""
        from .._live.prime import prime, received_sample

        if not self.wants(stage) or parallel.holds_unreduced_gradients(modules_of(stage.submod)):
            return None
        inputs = received_sample(stage, parse(received), self._sample(stage, received))
        if inputs is None:
            call("info", f"stage {stage.stage_index} receives integers, so it is primed only "
                 "from a sample: see prime_inputs")  # fmt: skip
            return None
        loss = None
        if stage.is_last and schedule._loss_fn is not None and step.get("target_mbs"):
            own = (getattr(schedule, "_loss_kwarg_mbs", None) or [{}])[0]
            options = {**(step.get("loss_kwargs") or {}), **own}
            loss = partial(_loss, schedule._loss_fn, step["target_mbs"][0], options)
        forward = partial(self._adapter.forward, stage)
        state = loss and (loss.args, getattr(schedule._loss_fn, "__self__", None))
        return partial(prime, stage, forward, inputs, given, loss, state)

    def _sample(self, stage: Any, received: str) -> tuple[torch.Tensor, ...] | None:
        samples = self._samples
        sample = samples.get(stage.stage_index) if isinstance(samples, Mapping) else samples
        if sample is None or stage.is_first:
            return None
        tensors = outputs_of(sample)
        if not all(isinstance(item, torch.Tensor) for item in tensors):
            raise Error(f"preshape: prime_inputs for stage {stage.stage_index} must be tensors")
        actual = json.dumps([{**describe(item), "requires_grad": False} for item in tensors])
        if fault := call("guard", stage.stage_index - 1, received, actual):
            raise Error("preshape: " + fault.replace("the stage returned", "prime_inputs has"))
        return tensors


def _loss(function: Any, target: Any, options: dict[str, Any], output: Any) -> torch.Tensor:
    return function(output, target, **options)
