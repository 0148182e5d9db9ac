"""Measures a stage that has been rehearsed, for the estimate that pp/estimate/ makes."""

from __future__ import annotations

import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves

from ..._core.machine import Machine
from ..._live import parallel
from ..._live.key import modules_of
from ..._native import Error
from ..._patches import Patches
from ..._warm import optimizers
from ..._warm.blocks import Blocks
from ..._warm.meter import Meter, bytes_on
from ..._warm.task import current
from .. import topology
from ..host import ScheduleHost
from ..stage_patches import StagePatches
from .metered_step import MeteredStep
from .single_stage import SingleStageExecutor
from .stub_transfers import Received, Routes, StubTransfers

# The first batch is timed this often at most, while its runs take this share of the rehearsal.
_MOST_RUNS, _SHARE, _LEAST_SECONDS = 7, 0.1, 2.0
_TRAINERS = ("torchtitan", "nemo_automodel")


@dataclass(frozen=True)
class Batch:
    """A step that was rehearsed. `length` is None if it is unknown, or differs by microbatch."""

    length: int | None
    arguments: dict[str, Any]
    received: list[Received]


class Measurements:
    """Runs the stage again, on rehearsed batches. It compiles nothing, and writes to no cache."""

    def __init__(self, host: ScheduleHost, machine: Machine) -> None:
        """`host` holds just the stage."""
        self._host, self._machine = host, machine
        (self._stage,) = host.torch_stages
        self._device, self._stages = host.stages[0].device, topology.stages_of(host.schedule)
        self._batches: list[Batch] = []

    def add(
        self, length: int | None, arguments: dict[str, Any], rehearsed: SingleStageExecutor
    ) -> None:
        """Call it just after the step, while the stage is still in that step's mode."""
        if length is not None and any(batch.length == length for batch in self._batches):
            return
        received = [rehearsed.received[m] for m in sorted(rehearsed.received)]
        self._batches.append(Batch(length, arguments, received))
        self._layouts = rehearsed.layouts(self._stage.stage_index)
        self._modes = [(module, module.training) for module in self._stage.submod.modules()]
        self._training, self._has_gradients = rehearsed.step.training, torch.is_grad_enabled()

    def take(self, rehearsal_seconds: float) -> dict[str, Any]:
        """Returns the fields that tools/cli/estimate/reader.cpp reads."""
        if getattr(self._host.schedule, "_comp_type_to_function_map", None):
            raise Error("preshape: the schedule runs functions of the trainer's own")
        self._host.schedule._has_backward = self._stage.has_backward = self._training
        for module, training in self._modes:
            module.training = training
        # An evaluation leaves FSDP's weights gathered, and a step begins with their shards.
        for module in modules_of(self._stage.submod):
            if isinstance(module, FSDPModule):
                module.reshard()
        self._blocks = Blocks(self._stage.submod)
        patterns: dict[tuple[int, ...], int] = {}
        budget = max(_SHARE * rehearsal_seconds, _LEAST_SECONDS)
        with torch.inference_mode(False), torch.set_grad_enabled(self._has_gradients):
            rank = self._rank()
            with _stance("fail_on_recompile"):
                batches = [
                    self._measure(batch, patterns, 0 if number else budget)
                    for number, batch in enumerate(self._batches)
                ]
            if rank is not None and self._training:
                with _stance("force_eager"):
                    rank["optimizer"] = optimizers.measure(self._device, self._weights())
        return self._blocks.describe(self._device) | {
            "batches": batches,
            "patterns": list(patterns),
            "rank": rank,
            "sharded": bool(parallel.sharded_parameters(modules_of(self._stage.submod))),
            "trainer": next((name for name in _TRAINERS if name in sys.modules), ""),
        }

    def _weights(self) -> list[torch.Tensor]:
        modules = [each.submod for each in self._stages]
        return [tensor for each in modules for tensor in (*each.parameters(), *each.buffers())]

    def _rank(self) -> dict[str, Any] | None:
        """What concerns all the rank's stages is measured once, with the last of them."""
        if any(each.stage_index > self._stage.stage_index for each in self._stages):
            return None
        device, weights = self._device, self._weights()
        found: dict[str, Any] = {"weights": bytes_on(device, weights), "other": 0}
        found |= {"capacity": None, "optimizer": None}
        if device.type != "cpu":
            given = tree_leaves([batch.arguments for batch in self._batches])
            known = bytes_on(device, [*weights, *given, *optimizers.tensors()])
            found["other"] = max(0, torch.accelerator.memory_allocated(device) - known)
            if describe := getattr(torch.get_device_module(device), "get_device_properties", None):
                found["capacity"] = describe(device).total_memory
        return found

    def _measure(
        self, batch: Batch, patterns: dict[tuple[int, ...], int], budget: float
    ) -> dict[str, Any]:
        began, meter = time.perf_counter(), Meter(self._device, counts_bytes=True)
        step, gradients = self._run(batch, meter)
        runs = [meter.seconds()]
        while len(runs) < _MOST_RUNS and (time.perf_counter() - began) + sum(runs[-1]) < budget:
            again = Meter(self._device, counts_bytes=False)
            if self._run(batch, again)[0].intervals != step.intervals:
                break
            runs.append(again.seconds())
        segments: list[list[Any]] = [[] for _ in step.actions]
        for (action, part), sizes, *seconds in zip(
            step.intervals, meter.allocations, *runs, strict=True
        ):
            pattern = patterns.setdefault(tuple(sizes), len(patterns))
            segments[action].append({"part": part, "pattern": pattern, "seconds": seconds})
        return {
            "length": batch.length,
            "inputs": bytes_on(self._device, tree_leaves(batch.arguments)),
            "gradients": gradients,
            "actions": step.actions,
            "segments": segments,
        }

    def _run(self, batch: Batch, meter: Meter) -> tuple[MeteredStep, int]:
        """Also returns the bytes of the gradients that the step has made."""
        stage, index, arguments = self._stage, self._stage.stage_index, dict(batch.arguments)
        if arguments.get("losses") is not None:
            arguments["losses"] = []
        # The gradient of a weight that is shared on this rank counts with the later stage.
        later = {p for s in self._stages if s.stage_index > index for p in s.submod.parameters()}
        for weight in stage.submod.parameters():
            is_made = weight in later and weight.requires_grad
            weight.grad = torch.zeros_like(weight) if is_made else None
        routes = Routes(index, topology.stage_ranks(stage), self._training)
        transfers = StubTransfers(index, self._training, routes, self._layouts, batch.received)
        step = MeteredStep(self._host.schedule, stage, self._blocks, meter)
        with Patches() as patches:
            StagePatches(stage, self._host, {index: transfers}, self._machine).install(patches)
            step.install(patches)
            step.run(arguments)
        made = [weight.grad for weight in stage.submod.parameters() if weight not in later]
        stage.clear_runtime_states()
        stage.submod.zero_grad()
        current().say(alive=True)
        return step, bytes_on(self._device, made)


def _stance(name: str) -> AbstractContextManager[Any]:
    return torch.compiler.set_stance(name) if "torch._dynamo" in sys.modules else nullcontext()
