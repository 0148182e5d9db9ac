"""Drives pp/protocol's Agreement for one schedule: describes its stages, traces them on a miss."""

from __future__ import annotations

import json
import weakref
from typing import Any

import torch

from .._live.arguments import Arguments
from .._live.capture import Untraceable, capture
from .._live.key import StageKey
from .._native import Error, call
from . import adapters
from .channel import Channel
from .recorder import Recorder

# For each local stage's index, what the trainer hands to it in each microbatch.
Given = dict[int, list[Arguments]]


class Planner:
    def __init__(
        self,
        stages: list[Any],
        adapter: adapters.ShapeExchangeAdapter,
        recorder: Recorder,
        overrides: dict[str, str],
        plan: str | None,
        traces: bool,
    ) -> None:
        self._stages = {stage.stage_index: stage for stage in stages}
        self._adapter, self._recorder = adapter, recorder
        self._last_stage, self._microbatches = stages[0].num_stages - 1, 0
        self.channel = Channel.of(adapters.group_of(stages[0]))
        pipeline = {
            "stage_ranks": adapters.stage_ranks(stages[0]),
            "rank": self.channel.rank,
            "members": self.channel.members,
            "overrides": overrides,
            "plan": plan,
        }
        self._handle = call("agreement_open", self.channel.handle, json.dumps(pipeline))
        weakref.finalize(self, call, "agreement_close", self._handle).atexit = False
        self._keys = {
            index: StageKey(index, stage.num_stages, torch.device(stage.device))
            for index, stage in self._stages.items()
            if traces and not stage.is_last
        }
        self._refusals = {index: adapters.refusal(stage) for index, stage in self._stages.items()}
        # Stages whose symbolic trace failed, and that are traced one size at a time.
        self._concrete: set[int] = set()

    def ask(self, name: str, *arguments: Any) -> Any:
        return call(f"agreement_{name}", self._handle, *arguments)

    def given(self, args: list[Any], kwargs: list[Any]) -> Given:
        """Every stage gets a microbatch's keywords, and only the first its other arguments."""
        later = [Arguments((), item) for item in kwargs] if any(self._stages) else []
        given = dict.fromkeys(self._stages, later)
        if 0 in given:
            given[0] = [Arguments(*pair) for pair in zip(args, kwargs, strict=True)]
        return given

    def agree(self, given: Given, step: dict[str, Any]) -> dict[str, Any]:
        """Returns the Verdict. `step` holds the fields of a Step, except its stages."""
        self._microbatches = step["microbatches"]
        with self._recorder.span("cache"):
            stages = [self._announcement(i, calls, step["training"]) for i, calls in given.items()]
            with self.channel.aborting():
                self.ask("begin", json.dumps({**step, "stages": stages}))
        while True:
            answer = json.loads(self.ask("next") or "{}")
            if "verdict" in answer:
                return answer["verdict"]
            if "trace" in answer:
                with self._recorder.span("capture"):
                    self._trace(answer["trace"], given)
            else:
                with self._recorder.span("agreement"):
                    self.channel.run()
                    self.ask("absorb")

    def boundary(self, stage: int) -> list[str]:
        """The signature of the stage's outputs, as JSON, for each microbatch."""
        if stage in (-1, self._last_stage):
            return ["[]"] * self._microbatches
        return self.ask("boundary", stage).split("\n")

    def stop_tracing(self) -> None:
        self._keys.clear()

    def _announcement(self, index: int, calls: list[Arguments], training: bool) -> dict[str, Any]:
        given = [arguments.call for arguments in calls]
        if all(item == given[0] for item in given):
            given = given[:1]
        stage = {"index": index, "given": given}
        if index in self._keys and not self._refusals[index]:
            module = self._stages[index].submod
            try:
                if key := self._keys[index].if_changed(module, training):
                    stage["key"] = key
                    self._refusals[index] = self._keys[index].refusal
            except Exception as error:
                self._refusals[index] = f"describing it raised {type(error).__name__}: {error}"
        return {**stage, "refusal": self._refusals[index]}

    def _trace(self, request: dict[str, Any], given: Given) -> None:
        index, tensors = request["stage"], request["tensors"]
        stage = self._stages[index]
        named = [spec for spec in tensors if spec.get("name")]
        arguments = next(item for item in given[index] if item.matches(named, request["context"]))
        attempts: list[list[list[int]]] = [[[] for _ in tensors]]
        if any(request["symbolic"]) and index not in self._concrete:
            attempts.insert(0, request["symbolic"])
        for symbolic in attempts:
            self._recorder.record["traces"] += 1
            try:
                findings = capture(
                    stage,
                    lambda *call: self._adapter.forward(stage, *call),
                    tensors,
                    symbolic,
                    arguments,
                    self._keys[index].describer.shared_state.values(),
                )
                self.ask("traced", json.dumps(findings))
                return
            except (Untraceable, Error) as error:
                reason = str(error).removeprefix("preshape: ")
            if any(symbolic):
                self._concrete.add(index)
                call("info", f"stage {index} is traced for each new shape, because {reason}")
        self.ask("trace_failed", reason)
