"""Runs each step of one schedule: agrees on its shapes, then lets the schedule do its work."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from .._live import parallel
from .._live.arguments import Arguments
from .._live.key import modules_of
from .._native import Error, call
from .._patches import Patches
from .._tensors import parse
from . import adapters, connect
from .guard import Guard, compare_supplied, signature
from .planner import Given, Planner
from .recorder import Recorder
from .transport import Transport
from .warm_up import Peers, Primer


class Timer:
    """Leaves a schedule's start-up to PyTorch, and records it."""

    def __init__(self, schedule: Any, report: str) -> None:
        self._schedule = schedule
        self._stages = adapters.stages_of(schedule)
        self._patches = Patches()
        self.recorder = Recorder(report, self._stages, self._patches)
        name = adapters.initializer_name(schedule)
        self._stock_initializer = getattr(schedule, name)
        self._patches.set(schedule, name, self._initialize)

    def step(self, run: Callable[[], Any], _arguments: dict[str, Any]) -> Any:
        self.recorder.begin_step(self._schedule._has_backward)
        result = run()
        self.recorder.end_step()
        return result

    def close(self) -> None:
        self._patches.undo()

    def _initialize(self, *args: Any, **kwargs: Any) -> None:
        with self.recorder.span("probe"), self.recorder.counting(forwards=True):
            self._stock_initializer(*args, **kwargs)


class Driver(Timer):
    """Replaces the warm-up round by a plan. In shadow mode and after a fallback, the round runs."""

    def __init__(
        self,
        schedule: Any,
        adapter: adapters.ShapeExchangeAdapter,
        overrides: dict[str, str],
        plan: str | None,
        prime_inputs: Any,
    ) -> None:
        self._settings = json.loads(call("settings", json.dumps(overrides)))
        super().__init__(schedule, self._settings["report"])
        self._adapter = adapter
        self._traces = plan is None and not self._settings["has_plan"]
        self.planner = Planner(self._stages, adapter, self.recorder, overrides, plan, self._traces)
        self._primer = Primer(self._settings["prime"], prime_inputs, adapter)
        self._senders = [stage for stage in self._stages if not stage.is_last]
        self._guards = {stage: Guard(stage, self._patches, self._fault) for stage in self._senders}
        self._takeover = Patches()
        self._transports: dict[Any, Transport] = {}
        self._peers: dict[bool, Peers] = {}
        self._supplied: dict[Any, adapters.Metas] = {}
        self._connected = False
        self._mode = ""
        self._shadow_fault = ""

    def step(self, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        recorder, channel = self.recorder, self.planner.channel
        recorder.begin_step(self._schedule._has_backward)
        began, waited = time.perf_counter(), channel.waited
        with recorder.counting(forwards=False):
            verdict = self._prepare(arguments)
        own = time.perf_counter() - began - (channel.waited - waited)
        recorder.record["mode"] = self._mode
        with self._peers_explained():
            result = run()
        for guard in self._guards.values():
            own, guard.seconds = own + guard.seconds, 0.0
        recorder.record["own_seconds"] = own - recorder.seconds_in("prime", "connect")
        if self._mode == "shadow" and (verdict["first"] or self._shadow_fault):
            self._report_shadow(verdict["seconds"])
        recorder.end_step()
        return result

    def close(self) -> None:
        self._give_back()
        super().close()

    def _prepare(self, arguments: dict[str, Any]) -> dict[str, Any]:
        began = time.perf_counter()
        training, count = self._schedule._has_backward, self._schedule._n_microbatches
        given = self._given(
            *self._schedule._check_inputs(arguments.get("arg_mbs"), arguments.get("kwarg_mbs"))
        )
        first = training not in self._peers
        if first:
            self._peers[training] = Peers(self._stages, training)
        peers = self._peers[training]
        step = {
            "training": training,
            "microbatches": count,
            "shared": bool(peers),
            "primes": first and any(map(self._primer.wants, self._stages)),
        }
        verdict = self.planner.agree(given, step)
        verdict["seconds"] = time.perf_counter() - began
        verdict["planned"] &= self._mode != "fallback"
        active = verdict["planned"] and not verdict["shadow"]
        priming = verdict["first"] and verdict["primes"] and active
        runs = self._priming_runs(given, arguments) if priming else [None] * len(self._stages)
        if verdict["shared"] and not verdict["shadow"] and (verdict["first"] or not active):
            runs = self._vote(peers, verdict, runs)

        if not verdict["planned"]:
            self._fall_back(verdict)
            return verdict
        self.recorder.record["cache"] = verdict["cache"]
        if verdict["first"] or verdict["cache"] == "miss":
            self._announce(verdict)
        self._mode = "shadow" if verdict["shadow"] else "planned"
        for stage, guard in self._guards.items():
            guard.expected = self.planner.boundary(stage.stage_index)
        if not verdict["shadow"]:
            self._take_over(count)
        if priming:
            self._prime(runs, bool(peers))
        return verdict

    def _given(self, args: list[Any], kwargs: list[Any]) -> Given:
        given: Given = {}
        later: list[Arguments] = []
        for stage in self._stages:
            if stage.is_first:
                given[0] = [Arguments(*pair) for pair in zip(args, kwargs, strict=True)]
            else:
                later = later or [Arguments((), item) for item in kwargs]
                given[stage.stage_index] = later
        return given

    def _received(self, stage: Any, count: int) -> list[str]:
        return ["[]"] * count if stage.is_first else self.planner.boundary(stage.stage_index - 1)

    def _priming_runs(self, given: Given, arguments: dict[str, Any]) -> list[Any]:
        with self._aborting():
            return [
                self._primer.prepare(
                    stage,
                    self._received(stage, 1)[0],
                    given[stage.stage_index][0],
                    self._schedule,
                    arguments,
                )
                for stage in self._stages
            ]

    def _vote(self, peers: Peers, verdict: dict[str, Any], runs: list[Any]) -> list[Any]:
        with self.recorder.span("agreement"):
            with self._aborting():
                planned, same, *primes = peers.all(
                    verdict["planned"], not verdict["changed"], *(run is not None for run in runs)
                )
            bits = self.planner.channel.vote(planned | same << 1, "vote on the mode")
        verdict["changed"] = not bits & 2
        if verdict["planned"] and not bits & 1:
            verdict["planned"] = False
            self.planner.ask("fall_back", "a pipeline that shares these stages cannot be planned")
        return [run if agreed else None for run, agreed in zip(runs, primes, strict=True)]

    def _announce(self, verdict: dict[str, Any]) -> None:
        leads = any(stage.is_first for stage in self._stages)
        line = f"{self.planner.ask('summary')} in {verdict['seconds'] * 1e3:.1f} ms"
        call("info" if leads and verdict["first"] else "debug", line)
        if (
            leads
            and self._settings["save_plan"]
            and (self._schedule._has_backward or not self._mode)
        ):
            from .._plan import Plan

            try:
                Plan.from_json(self.planner.ask("plan")).save(self._settings["save_plan"])
            except Error as error:
                call("warn", str(error).removeprefix("preshape: "))

    def _take_over(self, count: int) -> None:
        if not self._connected:
            self._connected = True
            self._adapter.prepare_groups(self._schedule)
            if connect.is_needed(self._stages[0]):
                with self.recorder.span("connect"):
                    # The vote names a rank that is absent, which NCCL's own time-out would not.
                    self.planner.channel.vote(0, "connection set-up")
                    connect.connect(self._stages, self._adapter)
        for stage in self._stages:
            if stage not in self._transports:
                self._transports[stage] = Transport(stage, self._adapter, self._takeover)
            sent = ["[]"] * count if stage.is_last else self._guards[stage].expected or []
            self._check_supplied(stage, sent[0])
            self._transports[stage].begin_step(
                [parse(text) for text in self._received(stage, count)],
                [parse(text) for text in sent],
            )
        # Trainers read these flags to learn whether a probe forward is still to come.
        adapters.mark_initialized(self._schedule, True)

    def _check_supplied(self, stage: Any, planned: str) -> None:
        supplied = None if stage.is_last else self._adapter.supplied_outputs(stage)
        if supplied is None or supplied == self._supplied.get(stage):
            return
        self._supplied[stage] = supplied
        if fault := compare_supplied(stage, planned, supplied):
            with self._aborting():
                if self._settings["strict"]:
                    raise Error(f"preshape: {fault} (PRESHAPE_STRICT is set)")
            call("warn", f"{fault}; the plan is used")

    def _prime(self, runs: list[Any], shared: bool) -> None:
        with self.recorder.span("prime"), self._aborting():
            for stage, run in zip(self._stages, runs, strict=True):
                try:
                    if run is not None:
                        run()
                except Exception as error:
                    if shared or isinstance(error, Error):
                        raise
                    call("warn", f"stage {stage.stage_index} could not be primed: {error!r}")
        self.planner.channel.vote(0, "end of priming")

    def _fall_back(self, verdict: dict[str, Any]) -> None:
        if self._mode != "fallback":
            self.planner.stop_tracing()
            self._give_back()
        elif verdict["changed"] and not verdict["shadow"]:
            self._forget_probe()
        self._mode = "fallback"

    def _give_back(self) -> None:
        if self._transports:
            self._takeover.undo()
            self._transports.clear()
            adapters.mark_initialized(self._schedule, False)

    def _forget_probe(self) -> None:
        adapters.mark_initialized(self._schedule, False)
        for stage in self._stages:
            self._adapter.forget_probe(stage)

    def _initialize(self, *args: Any, **kwargs: Any) -> None:
        if self._mode == "planned":
            return
        modules = [module for stage in self._stages for module in modules_of(stage.submod)]
        falls_back = self._mode == "fallback"
        # PyTorch's round clears the gradients of sharded parameters.
        kept = parallel.trained_parameters(modules)
        with parallel.gradients_set_aside(kept) if falls_back else nullcontext():
            super()._initialize(*args, **kwargs)
        for stage, guard in self._guards.items() if falls_back else ():
            probed = signature(self._adapter.probed_outputs(stage))
            guard.expected, guard.local = [probed] * self._schedule._n_microbatches, True

    def _fault(self, fault: str) -> None:
        if self._mode == "fallback":
            fault = fault.replace("the plan says", "the warm-up round found")
        elif self._traces:
            self.planner.ask("evict")
            fault += "; the cached shapes were dropped, so the next run traces again"
        if self._mode == "shadow":
            self._shadow_fault = self._shadow_fault or fault
            return
        self.planner.channel.abort(fault)
        raise Error(f"preshape: {fault}")

    def _report_shadow(self, planning: float) -> None:
        fault, self._shadow_fault = self._shadow_fault, ""
        probing = self.recorder.seconds_in("probe")
        self.recorder.record["shadow"] = {"agrees": not fault, "saved_seconds": probing - planning}
        if fault:
            call("warn", f"shadow: the plan disagrees at {fault}")
            return
        call(
            "info",
            f"shadow: the plan agrees on rank {dist.get_rank()}; the warm-up round took "
            f"{probing:.3f} s and planning {planning:.3f} s, so {probing - planning:.3f} s would be saved",
        )

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        """Tells the other ranks about a failure that only this one sees."""
        try:
            yield
        except Exception as error:
            self.planner.channel.abort(str(error).partition("\n")[0] or type(error).__name__)
            raise

    @contextmanager
    def _peers_explained(self) -> Iterator[None]:
        """Turns a failed transfer into the reason that a peer left behind, if one did."""
        try:
            yield
        except Error:
            raise
        except RuntimeError as error:
            reason = self.planner.channel.peer_abort()
            if reason is not None:
                if self._traces:
                    self.planner.ask("evict")
                raise reason from error
            if hasattr(error, "add_note"):
                ranks = " and ".join(f"rank {r}" for r in adapters.neighbour_ranks(self._stages))
                error.add_note(f"preshape: rank {dist.get_rank()} exchanges tensors with {ranks}")
            raise
