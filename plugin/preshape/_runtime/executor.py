"""Performs the step machine's actions for one step of a PyTorch schedule."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from .._live import parallel
from .._live.arguments import Arguments
from .._live.key import StageKey, modules_of, surroundings
from .._patches import Patches
from .._tensors import Layouts, TensorType
from . import connect, cues, machine, priming, stock
from .adapters import Adapter
from .buffers import BufferPool
from .carrier import Carrier
from .machine import Action, Cue, Machine, Mode, StageStep
from .port import Address, Port
from .recorder import Recorder
from .tracer import Tracer
from .warmth import warmth_of


@dataclass
class StageState:
    """What outlasts a step. Nothing here keeps the stage alive."""

    key: StageKey
    pool: BufferPool
    tracer: Tracer = field(default_factory=Tracer)
    meshes: dict[Any, Any] = field(default_factory=dict)
    # Upstream and downstream; None where that stage is on this rank or absent.
    addresses: list[Address | None] = field(default_factory=list)

    @staticmethod
    def of(stage: Any) -> StageState:
        device = torch.device(stage.device)
        return StageState(StageKey(stage.stage_index, stage.num_stages, device), BufferPool(device))


@dataclass
class Executor:
    schedule: Any
    stages: dict[int, Any]
    states: dict[int, StageState]
    adapter: Adapter
    machine: Machine
    recorder: Recorder
    primer: priming.Primer
    # The arguments of `_step_microbatches`, by name.
    arguments: dict[str, Any]

    def __post_init__(self) -> None:
        self._cues: dict[int, Cue] = {}
        names = ("arg_mbs", "kwarg_mbs")
        args, kwargs = self.schedule._check_inputs(*map(self.arguments.get, names))
        # Every stage gets a microbatch's keywords, and only the first its other arguments.
        self._given: dict[int, list[Arguments]] = {}
        if any(self.stages):
            distinct = {id(item) if item else 0: item for item in kwargs}
            read = {key: Arguments((), item) for key, item in distinct.items()}
            later = [read[id(item) if item else 0] for item in kwargs]
            self._given = dict.fromkeys(self.stages, later)
        if 0 in self.stages:
            self._given[0] = [Arguments(*pair) for pair in zip(args, kwargs, strict=True)]

    def begin(self, mode: Mode) -> bool:
        """Returns whether preshape carries the step's tensors."""
        steps = [self._stage_step(stage, mode) for stage in self.stages.values()]
        schedule, captured = self.schedule, self.recorder.clock.captured
        return self.machine.begin(
            schedule._has_backward, schedule._n_microbatches, captured, steps, self.perform
        )

    def carry(self, patches: Patches) -> None:
        for index, stage in self.stages.items():
            state = self.states[index]
            state.pool.release_escaped()
            layouts = Layouts(stage, state.meshes)
            state.addresses = state.addresses or [
                Address.of(stage, other, self.adapter)
                if 0 <= other < stage.num_stages and other not in self.stages
                else None
                for other in (index - 1, index + 1)
            ]
            upstream, downstream = [
                Port(address, self.machine, layouts, state.pool) if address else None
                for address in state.addresses
            ]
            ports = upstream, downstream
            carrier = Carrier(stage, self.adapter, self.machine, self.perform, layouts, ports)
            self.recorder.charge(carrier, stage, patches)
            carrier.install(self.schedule, patches)
        if self._cues:
            cues.install(self._cues, self.stages, self.machine, patches)

    def perform(self, action: Action) -> None:
        match action:
            case machine.Describe(index):
                self.machine.ask("described", {"stage": index, **self._key(index)})
            case machine.Trace(index, microbatch):
                stage = self.stages[index]
                forward = partial(self.adapter.forward, stage)
                self.states[index].tracer.start(
                    stage, forward, action, self._given[index][microbatch]
                )
            case machine.Collect(index, seconds):
                if findings := self.states[index].tracer.collect(seconds):
                    self.machine.ask("traced", {"stage": index, **findings})
            case machine.Connect():
                with self.recorder.counting(forwards=False):
                    connect.connect(list(self.stages.values()), self.adapter, self.machine.links)
            case machine.Prime():
                self._cues = action.cues
                try:
                    self.primer.prime(self.schedule, action, self._given, self.arguments)
                except Exception as error:
                    self.machine.links.abort(error)
                    raise

    def _key(self, index: int) -> dict[str, Any]:
        try:
            module = self.stages[index].submod
            key = self.states[index].key.take(module, self.schedule._has_backward)
            key = key | {"parts": list(key["parts"].items())}
            return key if index else key | _embedding(module)
        except Exception as error:
            return {"obstacle": ascii(f"describing it raised {error!r}")[1:-1]}

    def _stage_step(self, stage: Any, mode: Mode) -> StageStep:
        index, module, adapter = stage.stage_index, stage.submod, self.adapter
        condition = id(module), module.training, *surroundings(torch.device(stage.device)).values()
        warmth = warmth_of(module)
        step = StageStep(index, self._given[index], hash(condition), warmth.handle, warmth.dynamism)
        self.primer.describe(self.schedule, stage, step)
        if mode == Mode.PLANNED:
            step.declared = adapter.declared_outputs(stage)
        elif adapter.declares(stage, self.schedule._has_backward):
            step.stock_outputs = adapter.declared_outputs(stage)
        elif not stock.will_probe(self.schedule, adapter):
            step.stock_outputs = adapter.probed_outputs(stage)
        return step


def _embedding(module: torch.nn.Module) -> dict[str, Any]:
    """The type of a row of the stage's first table."""
    for item in (modules := modules_of(module)):
        if isinstance(item, torch.nn.Embedding):
            record = parallel.sharded_parameters(modules).get((id(item), "weight"))
            dtype = (record and record.mp_policy.param_dtype) or item.weight.dtype
            return {"embedding": TensorType((item.embedding_dim,), dtype).to_json()}
    return {}
