"""What the core keeps of one pipeline from step to step. None of it keeps a stage alive."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from .._live.key import StageKey, surroundings
from .._native import call
from .._tensors import type_of
from . import codec
from .buffers import BufferPool
from .channel import PeerOps
from .host import Host, Stage, Step
from .links import Links
from .machine import Machine, Setup
from .priming.history import CompileHistory, history_of
from .tracer import Tracer


@dataclass
class StageState:
    key: StageKey
    pool: BufferPool
    tracer: Tracer = field(default_factory=Tracer)
    meshes: dict[Any, Any] = field(default_factory=dict)
    # Upstream and downstream, once they are connected; None if that stage is local or absent.
    peers: list[PeerOps | None] = field(default_factory=list)


class Pipeline:
    """Call `machine.join()` on every rank, and then run each step with an Executor."""

    def __init__(self, host: Host, setup: Setup) -> None:
        self.stage_ranks = host.stage_ranks()
        compiles = setup.compiles or any(history_of(each.module).compiled for each in host.stages)
        self.machine = Machine(
            Links.of(host.group), self.stage_ranks, replace(setup, compiles=compiles)
        )
        count = len(self.stage_ranks)
        self.states = {
            each.index: StageState(
                StageKey(each.index, count, each.device), BufferPool(each.device)
            )
            for each in host.stages
        }
        self._last: tuple[Any, str] = None, ""

    def step_text(self, host: Host, step: Step) -> str:
        """Most steps are like the one before, whose text is kept."""
        facts = _facts(host, step, [history_of(stage.module) for stage in host.stages])
        if facts != self._last[0]:
            self._last = facts, _text(facts)
        return self._last[1]


def promises_priming(host: Host, step: Step, setup: Setup) -> bool:
    """The answer for a trainer that asks whether an extra forward will come before `step`."""
    # The trainer may yet compile a module, so no history is kept.
    histories = [history_of(stage.module, keep=False) for stage in host.stages]
    facts = _facts(host, step, histories)
    return call("promises_priming", json.dumps(setup.overrides), _text(facts)) == 1


def _facts(host: Host, step: Step, histories: list[CompileHistory]) -> dict[str, Any]:
    return {
        "training": step.training,
        "microbatches": len(step.given[host.stages[0].index]),
        "captured": step.captured,
        "stock_probes": step.stock_probes,
        "told_probe": step.told_probe,
        "prime_obstacle": step.prime_obstacle,
        "obstacle": step.obstacle,
        "stages": [_stage_facts(*pair, step) for pair in zip(host.stages, histories, strict=True)],
    }


def _stage_facts(stage: Stage, history: CompileHistory, step: Step) -> dict[str, Any]:
    index, module = stage.index, stage.module
    sample = step.samples.get(index)
    given = [each.types for each in step.given[index]]
    return {
        "index": index,
        "given": given[:1] if given and given.count(given[0]) == len(given) else given,
        "condition": hash((id(module), module.training, *surroundings(stage.device).values())),
        "declared": step.declared.get(index),
        "stock_outputs": step.stock_outputs.get(index),
        "history": history.handle,
        "dynamism": history.dynamism,
        "slow_at_first": history.compiled or stage.device.type != "cpu",
        "compiled": history.compiled,
        "lazy": any(map(nn.parameter.is_lazy, history.lazy_tensors)),
        "sample": sample and [type_of(tensor) for tensor in sample],
    }


def _text(facts: dict[str, Any]) -> str:
    signatures = ("declared", "stock_outputs", "sample")
    stages = [
        stage
        | {name: codec.write_signature(stage[name]) for name in signatures}
        | {"given": [codec.write_inputs(each) for each in stage["given"]]}
        for stage in facts["stages"]
    ]
    return json.dumps(facts | {"stages": stages})
