"""Rehearses one stage of a trainer that reads its microbatches from an iterator."""

from __future__ import annotations

import json
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .. import _compile_keys
from .._core import actions
from .._core.late.batches import Replay, is_iterator
from .._core.late.executor import LateExecutor, backward_on_zeros
from .._core.late.first_inputs import FirstInputs, watching
from .._core.late.host import LateHost
from .._core.machine import Settings, Setup
from .._core.pipeline import Pipeline
from .._live.arguments import Arguments
from .._native import Error, call
from .._nesting import Flat
from .batches import Length
from .fake_group import Collectives
from .task import current
from .turn import Measure, Turn, announce, conclude, overrides_for


def rehearse(host: LateHost, overrides: dict[str, str], obstacle: str) -> NoReturn:
    """Takes the place of the trainer's first step, and ends the process."""
    conclude(partial(_rehearse, host, overrides, obstacle))


def _rehearse(
    host: LateHost, overrides: dict[str, str], obstacle: str
) -> tuple[dict[str, Any], Measure]:
    if obstacle:
        raise Error(f"preshape: {obstacle}, so it cannot be rehearsed")
    task, settings, host = current(), Settings.read(overrides), _own_stage(host)
    (stage,), (source,), first = host.stages, host.iterators, host.training
    _compile_keys.stabilize()
    turn = Turn(settings.cache_dir, stage.device)
    setup = Setup(overrides_for(overrides), rehearsed_stage=stage.index, late_inputs=True)
    pipeline = Pipeline(host, setup)
    pipeline.machine.join()
    replay = Replay(source, stage.device) if is_iterator(source) else None
    if task.lengths and stage.index == 0 and source is not None and replay is None:
        raise Error(f"preshape: --lengths needs an iterator, but got a {type(source).__name__}")
    collectives = turn.start_running()
    # A job that evaluates first goes on to train.
    for training in [first, not first][: 1 + (task.evaluate or not first)]:
        host.training = training
        if training != first:
            stage.module.train(training)
        with torch.set_grad_enabled(torch.is_grad_enabled() if training == first else training):
            for length in [None, *task.lengths]:
                if replay is not None:
                    change = partial(_at_length, length, settings.varying_dims)
                    host.iterators = [map(change, replay.ahead())]
                may_prime = settings.forces_priming and length is None
                _Alone(pipeline, host, may_prime).run(announce(training, length), collectives)
                if training == first:
                    findings = json.loads(call("stub_findings", pipeline.machine.handle))
    return findings | turn.findings() | {"other_schedules": []}, _measure


def _measure(_seconds: float) -> NoReturn:
    raise Error("preshape: only the schedules of torch.distributed.pipelining can be measured")


def _own_stage(host: LateHost) -> LateHost:
    """Tells the launcher where the stages are, and ends the process if its stage is elsewhere."""
    task, members = current(), dist.get_process_group_ranks(host.group)
    layout = [members[rank] for rank in host.stage_ranks()]
    if layout != (task.layout or layout):
        raise Error(f"preshape: this rank puts the stages on ranks {layout}, not {task.layout}")
    peers = dist.get_process_group_ranks(host.replica_groups()[0])
    stages = {stage.index: stage for stage in host.stages}
    if task.stage not in stages:
        task.end(layout=layout, peers=peers)
    task.say(layout=layout, peers=peers)
    return host.only(stages[task.stage])


def _at_length(length: int | None, varying: list[int], batch: Any) -> Any:
    if length is None:
        return batch
    return Length.of(Arguments((batch,), {}), varying).changed(batch, length)


class _Alone(LateExecutor):
    """One step of one stage. pp/protocol's StubNeighbours take the place of the other stages."""

    def perform(self, action: actions.Action) -> None:
        if not isinstance(action, actions.Connect):
            super().perform(action)

    def run(self, name: str, collectives: Collectives) -> None:
        task, host, handle = current(), self.host, self.machine.handle
        (stage,) = host.stages
        is_first, is_last, sent = stage.index == 0, self._is_last(stage.index), []
        if not is_first:
            call("stub_hear", handle, task.take_over(f"{name}.forecast"))
        with self:
            self.begin()
            if not is_first:
                notes, inputs = task.take_over(f"{name}.outputs")
                call("stub_receive", handle, notes)
            transfers, (iterator,) = self.transfers()[stage.index], self.iterators()
            first_inputs = FirstInputs(self.machine)
            for microbatch in range(host.microbatches):
                received, first_inputs.microbatch = None, microbatch
                if not is_first:
                    transfers.put_inputs(
                        microbatch, [inputs[microbatch].to(stage.device, copy=True)]
                    )
                    received = transfers.inputs(microbatch)[0][0].requires_grad_()
                with (
                    collectives.watching(),
                    watching(stage.module if is_first else None, first_inputs),
                ):
                    output = host.forward(stage, received, iterator, is_last)
                if not is_last:
                    transfers.note_outputs(microbatch, Flat([output.detach()]))
                    sent.append(output.detach().to("cpu", copy=True))
                if host.training:
                    backward_on_zeros(output)
                task.say(alive=True)
            self.finish()
        if not is_last:
            task.hand_on(f"{name}.forecast", call("stub_forecast", handle, True))
            task.hand_on(f"{name}.outputs", (call("stub_outputs", handle), sent))
