"""Runs the steps of one stage with no neighbour: pp/protocol's StubNeighbours take their place."""

from __future__ import annotations

import json
from typing import Any

import torch

from ..._core import actions
from ..._core.executor import Executor
from ..._core.host import Step
from ..._core.pipeline import Pipeline
from ..._native import call
from ..._nesting import flatten
from ..._patches import Patches
from ..._tensors import TensorType, dense, type_of
from ..._warm.fake_group import Collectives
from ..._warm.task import current
from ..host import ScheduleHost
from ..stage_patches import StagePatches
from .stub_transfers import Received


class SingleStageExecutor(Executor):
    """One step. `host` holds just the stage, and `name` tells the step's files from others."""

    host: ScheduleHost

    def __init__(
        self,
        pipeline: Pipeline,
        host: ScheduleHost,
        step: Step,
        name: str,
        collectives: Collectives,
    ) -> None:
        super().__init__(pipeline, host, step)
        self.name, self.collectives = name, collectives
        (self._stage,) = host.torch_stages
        # By microbatch, once the step has run.
        self.received: dict[int, Received] = {}
        self._layouts, self._has_forecast = (
            self.layouts(self._stage.stage_index),
            self._stage.is_last,
        )

    def findings(self) -> dict[str, Any]:
        return json.loads(call("stub_findings", self.machine.handle))

    def run(self) -> None:
        task, stage, handle = current(), self._stage, self.machine.handle
        if not stage.is_first:
            call("stub_hear", handle, task.take_over(f"{self.name}.forecast"))
        with self, Patches() as patches:
            self.begin()
            self._hand_forecast_on(over=False)
            received = []
            if not stage.is_first:
                notes, received = task.take_over(f"{self.name}.outputs")
                call("stub_receive", handle, notes)
            self._patches = StagePatches(stage, self.host, self.transfers(), self.machine)
            self._patches.install(patches)
            sent = self._microbatches(received)
            self.finish()
        self._hand_forecast_on(over=True)
        if not stage.is_last:
            task.hand_on(f"{self.name}.outputs", (call("stub_outputs", handle), sent))

    def perform(self, action: actions.Action) -> None:
        match action:
            case actions.Connect():
                return
            case actions.Trace():
                current().say(phase="tracing")
            case actions.Collect(stage):
                action = actions.Collect(stage, 3600)
            case actions.Prime():
                # With --jobs, the next stage can now compile beside this one.
                self._hand_forecast_on(over=False)
                current().say(phase="priming")
        super().perform(action)

    def _hand_forecast_on(self, over: bool) -> None:
        if self._has_forecast:
            return
        if (forecast := call("stub_forecast", self.machine.handle, over)) != "null":
            current().hand_on(f"{self.name}.forecast", forecast)
            self._has_forecast = True

    def _order(self) -> list[tuple[str, int]]:
        """The stage's work as the schedule orders it, which decides how much memory it takes."""
        count = self.host.schedule._n_microbatches
        if not self._stage.has_backward:
            return [("FORWARD", microbatch) for microbatch in range(count)]
        orders = self.host.version.action_table(self.host.schedule).values()
        index = self._stage.stage_index
        own = [(work, m) for order in orders for work, stage, m in order if stage == index]
        plain = [(work, m) for m in range(count) for work in ("FORWARD", "FULL_BACKWARD")]
        forwards = [microbatch for work, microbatch in own if work == "FORWARD"]
        backwards = [m for work, m in own if work in ("FULL_BACKWARD", "BACKWARD_INPUT")]
        return own if sorted(forwards) == sorted(backwards) == list(range(count)) else plain

    def _microbatches(self, received: list[Any]) -> list[list[tuple[torch.Tensor, TensorType]]]:
        stage, losses = self._stage, {}
        sent: dict[int, list[tuple[torch.Tensor, TensorType]]] = {}
        stage.clear_runtime_states()
        for work, m in self._order():
            if work == "FORWARD":
                sent[m], losses[m] = self._forward(m, received[m] if received else [])
            elif work in ("FULL_BACKWARD", "BACKWARD_INPUT"):
                if not stage.is_last:
                    zeros = [self._layouts.zero_gradient(k) for _, k in sent[m] if k.gradient]
                    stage.set_local_bwd_input(zeros, m)
                stage.backward_one_chunk(m, losses.pop(m), full_backward=work == "FULL_BACKWARD")
                stage.bwd_cache.pop(m, None)
            elif work == "BACKWARD_WEIGHT":
                stage.backward_weight_one_chunk(m)
            current().say(alive=True)
        if stage.has_backward:
            stage.perform_reduce_grad(1)
            stage.submod.zero_grad()
        return [sent[m] for m in sorted(sent)]

    def _forward(self, microbatch: int, received: list[Any]) -> tuple[list[Any], Any]:
        stage, given = self._stage, self.step.given[self._stage.stage_index][microbatch]
        if not stage.is_first:
            tensors = [
                self._layouts.wrap(local.to(stage.device, copy=True), kind).requires_grad_(
                    kind.gradient
                )
                for local, kind in received
            ]
            stage.set_local_fwd_input(tuple(tensors), microbatch)
        with self.collectives.watching():
            result = stage.forward_one_chunk(microbatch, given.args, given.kwargs)
        if not stage.is_first:
            self.received[microbatch] = received, self._patches.input_structure
        if stage.is_last:
            stage.output_chunks.clear()
            loss = self.step.loss(microbatch)
            return [], loss(result) if loss else None
        sent = []
        for tensor in flatten(result).tensors:
            kind = type_of(tensor, stage.has_backward)
            if kind.sharding is not None:
                self._layouts.remember(tensor, kind.sharding)
            sent.append((dense(tensor).to("cpu", copy=True), kind))
        return sent, None
