"""What all ranks do together once they agree: vote with other pipelines, connect and prime."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .._live import parallel
from .._live.arguments import Arguments
from .._live.key import modules_of
from .._live.prime import is_worthwhile, prime, received_sample
from .._native import Error, call
from .._tensors import describe, outputs_of, parse
from . import adapters, connect
from .channel import Channel
from .planner import Given, Planner
from .recorder import Recorder

# A stage's priming run, or None if it is not to be primed.
Run = Callable[[], None] | None


class WarmUp:
    def __init__(
        self,
        schedule: Any,
        adapter: adapters.ShapeExchangeAdapter,
        planner: Planner,
        recorder: Recorder,
        policy: str,
        samples: Any,
    ) -> None:
        self._schedule, self._adapter = schedule, adapter
        self._planner, self._recorder = planner, recorder
        self._policy, self._samples = policy, samples
        self._stages = adapters.stages_of(schedule)
        self._channel = planner.channel
        # By training or evaluation: the groups in which the stages run collectives.
        self._peers: dict[bool, list[Any]] = {}
        self._connected = False

    def describe_step(self) -> dict[str, Any]:
        """The fields of pp/protocol's Step, except its stages."""
        training = self._schedule._has_backward
        first = training not in self._peers
        if first:
            modules = [module for stage in self._stages for module in modules_of(stage.submod)]
            self._peers[training] = parallel.peer_groups(modules, training)
        return {
            "training": training,
            "microbatches": self._schedule._n_microbatches,
            "shared": bool(self._peers[training]),
            "primes": first and any(map(self._wants_priming, self._stages)),
        }

    def run(self, verdict: dict[str, Any], given: Given, arguments: dict[str, Any]) -> None:
        """Updates `verdict` with what the pipelines that share these stages have decided."""
        if verdict["planned"] and not verdict["first"]:
            return
        runs: list[Run] = [None] * len(self._stages)
        if verdict["planned"] and verdict["primes"]:
            with self._channel.aborting():
                runs = [
                    self._priming_run(s, given[s.stage_index][0], arguments) for s in self._stages
                ]
        if verdict["shared"]:
            with self._recorder.span("agreement"):
                runs = self._vote(verdict, runs)
        if verdict["planned"]:
            with self._recorder.counting(forwards=False):
                self._connect()
            if verdict["primes"]:
                self._prime(runs)

    def _vote(self, verdict: dict[str, Any], runs: list[Run]) -> list[Run]:
        """Ranks that share a stage all probe or none, and all prime or none, or they would hang."""
        answers = [verdict["planned"], not verdict["changed"], *(run is not None for run in runs)]
        with self._channel.aborting():
            for group in self._peers[self._schedule._has_backward]:
                answers = Channel.of(group).vote(answers, "vote of the ranks that share a stage")
        planned, same = self._channel.vote(answers[:2], "vote on the mode")
        if verdict["planned"] and not planned:
            self._planner.ask("fall_back", "a pipeline that shares these stages cannot be planned")
        verdict.update(planned=planned, changed=not same)
        return [run if agreed else None for run, agreed in zip(runs, answers[2:], strict=True)]

    def _connect(self) -> None:
        if self._connected:
            return
        self._connected = True
        self._adapter.prepare_groups(self._schedule)
        if not connect.is_needed(self._stages[0]):
            return
        with self._recorder.span("connect"):
            # The Store can name a rank that is absent, which the back end's errors do not.
            self._channel.vote([], "connection set-up")
            try:
                connect.connect(self._stages, self._adapter)
            except RuntimeError:
                self._channel.roll_call("end of connection set-up")
                raise

    def _prime(self, runs: list[Run]) -> None:
        with self._recorder.span("prime"), self._channel.aborting():
            for stage, run in zip(self._stages, runs, strict=True):
                try:
                    if run is not None:
                        run()
                except Exception as error:
                    if self._peers[self._schedule._has_backward] or isinstance(error, Error):
                        raise
                    call("warn", f"stage {stage.stage_index} could not be primed: {error!r}")
        self._channel.vote([], "end of priming")

    def _wants_priming(self, stage: Any) -> bool:
        return is_worthwhile(stage) if self._policy == "auto" else self._policy == "always"

    def _priming_run(self, stage: Any, given: Arguments, arguments: dict[str, Any]) -> Run:
        modules = modules_of(stage.submod)
        if not self._wants_priming(stage) or parallel.holds_unreduced_gradients(modules):
            return None
        received = self._planner.boundary(stage.stage_index - 1)[0]
        inputs = received_sample(stage, parse(received), self._sample(stage, received))
        if inputs is None:
            reason = "receives integers, so it is primed only from a sample: see prime_inputs"
            call("info", f"stage {stage.stage_index} {reason}")
            return None
        loss, function = None, self._schedule._loss_fn
        if stage.is_last and function is not None and arguments.get("target_mbs"):
            own = (getattr(self._schedule, "_loss_kwarg_mbs", None) or [{}])[0]
            options = {**(arguments.get("loss_kwargs") or {}), **own}
            loss = partial(_loss, function, arguments["target_mbs"][0], options)
        state = loss and (loss.args, getattr(function, "__self__", None))
        return partial(
            prime, stage, partial(self._adapter.forward, stage), inputs, given, loss, state
        )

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
