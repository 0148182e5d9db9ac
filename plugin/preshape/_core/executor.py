"""Runs one step's share of preshape's work: it performs the step machine's actions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._live import parallel
from .._live.key import modules_of
from .._live.trace import Request
from .._tensors import Layouts, TensorType
from . import actions, codec, connect
from .channel import PeerChannel, PeerOps
from .host import Host, Stage, Step
from .pipeline import Pipeline
from .priming.hints import CompileHints
from .priming.replicas import Replicas
from .priming.run import PrimeRun, Priming
from .priming.state import SavedState
from .transfers import StageTransfers


class Executor:
    """A host runs a step like this, where `run` moves the tensors through the StageTransfers:

    with Executor(pipeline, host, step) as executor:
        executor.begin()
        run(executor.transfers())
        executor.finish()
    """

    def __init__(self, pipeline: Pipeline, host: Host, step: Step) -> None:
        self.machine, self.host, self.step = pipeline.machine, host, step
        self._pipeline = pipeline
        self._stages = {stage.index: stage for stage in host.stages}
        self._hints: CompileHints | None = None
        self._priming: Priming | None = None
        self._saved: SavedState | None = None

    def __enter__(self) -> Executor:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._hints is not None:
            self._hints.close()
        if failure is not None:
            self.machine.call("abandon")
        if self._priming is not None:
            self._priming.close()

    def begin(self) -> bool:
        """Returns whether preshape moves the step's tensors."""
        carries = self.machine.begin(self._pipeline.step_text(self.host, self.step), self.perform)
        self._saved = None
        return carries

    def finish(self) -> None:
        self.machine.finish(self.perform)

    def layouts(self, index: int) -> Layouts:
        return Layouts(self._stages[index], self._pipeline.states[index].meshes)

    def transfers(self) -> dict[int, StageTransfers]:
        """By the index of each local stage."""
        made, ranks = {}, self._pipeline.stage_ranks
        for index in self._stages:
            state, layouts = self._pipeline.states[index], self.layouts(index)
            state.pool.release_escaped()
            state.peers = state.peers or [
                PeerOps.of(self.host, index, other)
                if 0 <= other < len(ranks) and ranks[other] != ranks[index]
                else None
                for other in (index - 1, index + 1)
            ]
            channels = [
                peer and PeerChannel(peer, self.machine, layouts, state.pool)
                for peer in state.peers
            ]
            made[index] = StageTransfers(
                index,
                self.step.training,
                self.machine,
                self.perform,
                layouts,
                channels,
                self._hints,
            )
        return made

    def perform(self, action: actions.Action) -> None:
        match action:
            case actions.Describe(index):
                self.machine.call("described", index, json.dumps(self._key(index)))
            case actions.Trace(index, microbatch, received, symbolic):
                given, is_last = self.step.given[index][microbatch], self._is_last(index)
                request = Request(*received, given, symbolic, self.step.training, is_last)
                tracer = self._pipeline.states[index].tracer
                tracer.start(self._stages[index], request, action.background)
            case actions.Collect(index, seconds):
                if findings := self._pipeline.states[index].tracer.collect(seconds):
                    self.machine.call("traced", index, json.dumps(findings))
            case actions.Connect():
                connect.connect(self.host, self.machine.links)
            case actions.CompileHint():
                self._hints = self._hints or CompileHints(self.machine)
                self._hints.add(action, self._stages[action.stage].module)
            case _:
                try:
                    self._prime(action)
                except Exception as error:
                    self.machine.links.abort(error)
                    raise

    def replicas(self) -> Replicas:
        return Replicas(self.host.stages, self.step.training)

    def prime_run(self, stages: Sequence[Stage], first: actions.Prime) -> Priming:
        return PrimeRun(self.host, self.step, stages, first)

    def _prime(self, action: actions.Action) -> None:
        match action:
            case actions.Compare(text):
                self.machine.call("compared", self.replicas().gather(text))
            case actions.Prime(index, microbatch):
                stages = self.host.stages if action.with_replicas else [self._stages[index]]
                self._priming = self._priming or self.prime_run(stages, action)
                if self._hints is not None:
                    self._hints.apply(index, microbatch)
                outputs, integers = self._priming.forward(
                    self._stages[index], self.layouts(index), action, self._is_last(index)
                )
                text = codec.payload_text(outputs) if outputs else "null"
                self.machine.call("primed", text, integers)
            case actions.FinishPriming() if self._priming is not None:
                self._saved, restorable = self._priming.finish()
                self._priming = None
                self.machine.call("examined", self._saved is not None, restorable)
            case actions.Restore() if self._saved is not None:
                self._saved.restore()

    def _is_last(self, index: int) -> bool:
        return index + 1 == len(self._pipeline.stage_ranks)

    def _key(self, index: int) -> dict[str, Any]:
        try:
            module = self._stages[index].module
            key = self._pipeline.states[index].key.take(module, self.step.training)
            key = key | {"parts": list(key["parts"].items())}
            return key if index else key | _embedding(module)
        except Exception as error:
            return {"obstacle": ascii(f"describing it raised {error!r}")[1:-1]}


def _embedding(module: nn.Module) -> dict[str, Any]:
    """The type of one row of the module's first embedding table."""
    for item in (modules := modules_of(module)):
        if isinstance(item, torch.nn.Embedding):
            record = parallel.sharded_parameters(modules).get((id(item), "weight"))
            dtype = (record and record.mp_policy.param_dtype) or item.weight.dtype
            return {"embedding": TensorType((item.embedding_dim,), dtype).to_json()}
    return {}
