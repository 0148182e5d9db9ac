"""Runs each step of one schedule: agrees on its shapes, then lets the schedule do its work."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from .._native import Error, call
from .._patches import Patches
from .._plan import Plan
from .._tensors import parse
from . import adapters
from .guard import Guard, compare_supplied, signature
from .planner import Planner
from .stock import Stock
from .transport import Transport
from .warm_up import WarmUp


class Driver(Stock):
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
        self._only_watches = call("activation", json.dumps(overrides)) == "shadow"
        self._traces = plan is None and not self._settings["has_plan"]
        self.planner = Planner(self._stages, adapter, self._recorder, overrides, plan, self._traces)
        self._warm_up = WarmUp(
            schedule, adapter, self.planner, self._recorder, self._settings["prime"], prime_inputs
        )
        self._senders = [stage for stage in self._stages if not stage.is_last]
        self._transports = {stage: Transport(stage, adapter) for stage in self._stages}
        self._supplied: dict[Any, adapters.Metas] = {}
        # A StepRecord's mode; empty before the first step.
        self._mode = ""
        self._shadow_fault = ""

    def step(self, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        if self._mode == "stock":
            return super().step(run, arguments)
        recorder, channel = self._recorder, self.planner.channel
        with Patches() as patches:
            began, waited = time.perf_counter(), channel.waited
            recorder.begin_step(self._schedule._has_backward, patches)
            verdict = self._decide(arguments)
            guards = self._install(patches)
            planning = time.perf_counter() - began
            own = planning - (channel.waited - waited) - recorder.seconds_in("prime", "connect")
            result = self._run(run)
        recorder.record["mode"] = self._mode
        recorder.record["own_seconds"] = own + sum(guard.seconds for guard in guards)
        if self._mode == "shadow" and (verdict["first"] or self._shadow_fault):
            self._report_shadow(planning)
        recorder.end_step()
        return result

    def close(self) -> None:
        if self._mode == "planned":
            adapters.mark_initialized(self._schedule, False)

    def _decide(self, arguments: dict[str, Any]) -> dict[str, Any]:
        began = time.perf_counter()
        calls = self._schedule._check_inputs(arguments.get("arg_mbs"), arguments.get("kwarg_mbs"))
        given = self.planner.given(*calls)
        try:
            verdict = self.planner.agree(given, self._warm_up.describe_step())
        except Error as error:
            if not self._only_watches:
                raise
            # Shadow mode never stops a job that would run without preshape.
            call("warn", f"shadow: {str(error).removeprefix('preshape: ')}")
            verdict = {"planned": False, "shadow": True}
        if verdict["planned"]:
            self._recorder.record["cache"] = verdict["cache"]
            if verdict["first"] or verdict["cache"] == "miss":
                self._announce(verdict["first"], time.perf_counter() - began)
        if verdict["shadow"]:
            self._mode = "shadow" if verdict["planned"] else "stock"
            return verdict
        self._warm_up.run(verdict, given, arguments)
        if not verdict["planned"]:
            self.planner.stop_tracing()
            if self._mode == "planned" or (self._mode == "fallback" and verdict["changed"]):
                adapters.mark_initialized(self._schedule, False)
                for stage in self._stages:
                    self._adapter.forget_probe(stage)
        self._mode = "planned" if verdict["planned"] else "fallback"
        return verdict

    def _announce(self, first: bool, seconds: float) -> None:
        leads = any(stage.is_first for stage in self._stages)
        line = f"{self.planner.ask('summary')} in {seconds * 1e3:.1f} ms"
        call("info" if leads and first else "debug", line)
        # An evaluation step's plan has no gradients, so it never replaces a training step's.
        if (
            leads
            and self._settings["save_plan"]
            and (self._schedule._has_backward or not self._mode)
        ):
            try:
                Plan.from_json(self.planner.ask("plan")).save(self._settings["save_plan"])
            except Error as error:
                call("warn", str(error).removeprefix("preshape: "))

    def _install(self, patches: Patches) -> list[Guard]:
        if self._mode != "planned":
            self._allow_round(patches, keep_gradients=self._mode == "fallback")
        if self._mode == "stock":
            return []
        if self._mode == "fallback":
            for stage in self._senders:
                self._adapter.drop_checks(stage, patches)
            return [
                Guard(stage, partial(self._probed, stage), self._fault, patches, local=True)
                for stage in self._senders
            ]
        sent = {stage: self.planner.boundary(stage.stage_index) for stage in self._stages}
        if self._mode == "planned":
            patches.set(self._schedule, adapters.initializer_name(self._schedule), _nothing)
            # Trainers read these flags to learn whether a probe forward is still to come.
            adapters.mark_initialized(self._schedule, True)
            for stage in self._senders:
                self._check_supplied(stage, sent[stage][0])
            for stage, transport in self._transports.items():
                received = self.planner.boundary(stage.stage_index - 1)
                transport.install(
                    list(map(parse, received)), list(map(parse, sent[stage])), patches
                )
        return [
            Guard(stage, sent[stage].__getitem__, self._fault, patches) for stage in self._senders
        ]

    def _probed(self, stage: Any, _microbatch: int) -> str:
        return signature(self._adapter.probed_outputs(stage))

    def _check_supplied(self, stage: Any, planned: str) -> None:
        supplied = self._adapter.supplied_outputs(stage)
        if supplied is None or supplied == self._supplied.get(stage):
            return
        self._supplied[stage] = supplied
        if fault := compare_supplied(stage, planned, supplied):
            if self._settings["strict"]:
                self._stop(f"{fault} (PRESHAPE_STRICT is set)")
            call("warn", f"{fault}; the plan is used")

    def _run(self, run: Callable[[], Any]) -> Any:
        """Turns a failed transfer into the reason that a peer left behind, if one did."""
        try:
            return run()
        except Error:
            raise
        except RuntimeError as error:
            reason = self.planner.channel.peer_abort()
            if reason is not None:
                # This host's cache may hold entries as stale as the peer's.
                self.planner.ask("evict")
                raise reason from error
            if hasattr(error, "add_note"):
                ranks = " and ".join(f"rank {r}" for r in adapters.neighbour_ranks(self._stages))
                error.add_note(f"preshape: rank {dist.get_rank()} exchanges tensors with {ranks}")
            raise

    def _fault(self, fault: str) -> None:
        if self._mode == "fallback":
            fault = fault.replace("the plan says", "the warm-up round found")
        elif self._traces:
            self.planner.ask("evict")
            fault += "; the cached shapes were dropped, so the next run traces again"
        if self._mode != "shadow":
            self._stop(fault)
        self._shadow_fault = self._shadow_fault or fault

    def _stop(self, fault: str) -> None:
        self.planner.channel.abort(fault)
        raise Error(f"preshape: {fault}")

    def _report_shadow(self, planning: float) -> None:
        fault, self._shadow_fault = self._shadow_fault, ""
        probing = self._recorder.seconds_in("probe")
        saved = probing - planning
        self._recorder.record["shadow"] = {"agrees": not fault, "saved_seconds": saved}
        if fault:
            call("warn", f"shadow: the plan disagrees at {fault}")
            return
        call(
            "info",
            f"shadow: the plan agrees on rank {dist.get_rank()}; the warm-up round took "
            f"{probing:.3f} s and planning {planning:.3f} s, so {saved:.3f} s would be saved",
        )


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass
