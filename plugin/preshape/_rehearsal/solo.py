"""Runs the steps of one stage with no neighbour: pp/protocol's Understudy plays those."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch

from .._native import call
from .._nesting import flatten
from .._patches import Patches
from .._runtime import cues, machine
from .._runtime.carrier import Carrier
from .._runtime.executor import Executor
from .._runtime.machine import Action, Mode
from .._runtime.priming import actions_of, loss_of
from .._tensors import Layouts, TensorType, dense, type_of
from .fake_group import Collectives
from .task import current


@dataclass
class SoloStep(Executor):
    """One step. `stages` holds just the stage, and `name` tells the step's files from others."""

    name: str
    collectives: Collectives

    def ask(self, what: str, value: Any = None) -> Any:
        return json.loads(call("understudy_ask", self.machine.handle, what, json.dumps(value)))

    def run(self) -> None:
        task, (stage,) = current(), self.stages.values()
        self._stage, self._has_forecast = stage, stage.is_last
        self._layouts = Layouts(stage, self.states[stage.stage_index].meshes)
        if not stage.is_first:
            self.ask("hear", task.take_over(f"{self.name}.forecast"))
        self.begin(Mode.PLANNED)
        self._hand_forecast_on(over=False)
        received = []
        if not stage.is_first:
            notes, received = task.take_over(f"{self.name}.outputs")
            self.ask("receive", notes)
        with Patches() as patches:
            ports = None, None
            Carrier(stage, self.adapter, self.machine, self.perform, self._layouts, ports).install(
                self.schedule, patches
            )
            cues.install(self._cues, self.stages, self.machine, patches)
            sent = self._microbatches(received)
        self.machine.finish(self.perform)
        self._hand_forecast_on(over=True)
        if not stage.is_last:
            task.hand_on(f"{self.name}.outputs", (self.ask("outputs"), sent))

    def perform(self, action: Action) -> None:
        match action:
            case machine.Connect():
                return
            case machine.Trace():
                current().say(phase="tracing")
            case machine.Collect(stage):
                action = machine.Collect(stage, 3600)
            case machine.Prime():
                # With --jobs, the next stage can now compile beside this one.
                self._hand_forecast_on(over=False)
                if action.rehearsals:
                    current().say(phase="priming")
        super().perform(action)

    def _hand_forecast_on(self, over: bool) -> None:
        if not self._has_forecast and (forecast := self.ask("forecast", over)):
            current().hand_on(f"{self.name}.forecast", forecast)
            self._has_forecast = True

    def _order(self) -> list[tuple[str, int]]:
        """The stage's work as the schedule orders it, which decides how much memory it takes."""
        count = self.schedule._n_microbatches
        if not self._stage.has_backward:
            return [("FORWARD", microbatch) for microbatch in range(count)]
        own = [
            (action.computation_type.name, action.microbatch_index)
            for action in actions_of(self.schedule)
            if action.stage_index == self._stage.stage_index
        ]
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
        stage, given = self._stage, self._given[self._stage.stage_index][microbatch]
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
        if stage.is_last:
            stage.output_chunks.clear()
            loss = loss_of(self.schedule, self.arguments, microbatch)
            return [], loss(result) if loss else None
        sent = []
        for tensor in flatten(result).tensors:
            kind = type_of(tensor, stage.has_backward)
            if kind.sharding is not None:
                self._layouts.remember(tensor, kind.sharding)
            sent.append((dense(tensor).to("cpu", copy=True), kind))
        return sent, None
