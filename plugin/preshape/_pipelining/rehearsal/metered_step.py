"""One step of the trainer's own schedule on one rank, in which a single stage really runs."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import schedules
from torch.nn.parallel import DistributedDataParallel

from ..._live.key import modules_of
from ..._patches import Patches
from ..._warm.blocks import Blocks
from ..._warm.meter import Meter
from .. import topology
from ..topology import Schedule, TorchStage
from .stub_transfers import Routes, Transfer

_REDUCTIONS = ("perform_reduce_grad", "start_gradient_reduction", "wait_for_gradient_reduction")
_OUT_OF_ORDER = "its blocks are not called once each, in order"


class MeteredStep:
    """Records the rank's actions as the schedule takes them, with the fields that
    pp/estimate/measurements.h describes. The rank's other stages are stubs, whose actions are
    recorded but do nothing. So all the stages of a rank record the same list, and their memory
    can be added up action by action.
    """

    def __init__(self, schedule: Schedule, stage: TorchStage, blocks: Blocks, meter: Meter) -> None:
        self._schedule, self._stage, self._blocks, self._meter = schedule, stage, blocks, meter
        self.actions: list[dict[str, Any]] = []
        # For each of the meter's intervals: its action, and the part of the stage that ran in it.
        self.intervals: list[tuple[int, int]] = []
        self._is_in_action = self._has_passed_blocks = False

    def install(self, patches: Patches) -> None:
        """The stage must already have its StagePatches."""
        patches.set(schedules, "_batch_p2p", self._post)
        self._blocks.watch(patches, self._enter)
        for stage in topology.stages_of(self._schedule):
            self._record(stage, patches)
            if stage is not self._stage:
                self._stub(stage, patches)

    def run(self, arguments: dict[str, Any]) -> None:
        stages = topology.stages_of(self._schedule)
        returns_outputs = arguments.get("return_outputs", True)
        for stage in stages:
            stage.clear_runtime_states()
        with self._meter.running():
            # The instance's method leads back to the rehearsal.
            type(self._schedule)._step_microbatches(self._schedule, **arguments)
            for last in (each for each in stages if each.is_last and returns_outputs):
                self._action("outputs", last, -1, self._schedule._merge_outputs, last.output_chunks)
        if self._blocks.last_part > 1 and not self._has_passed_blocks:
            self._blocks.obstacle = self._blocks.obstacle or _OUT_OF_ORDER

    def _record(self, stage: TorchStage, patches: Patches) -> None:
        def chunk(kind: str, method: Any, microbatch: int, *args: Any, **kwargs: Any) -> Any:
            kind = kind if kwargs.get("full_backward", True) else "backward_input"
            # DDP fails on the result of a fake all-reduce, which only its last backward starts.
            if "last_backward" in kwargs and isinstance(stage.submod, DistributedDataParallel):
                kwargs["last_backward"] = False
            return self._action(kind, stage, microbatch, method, microbatch, *args, **kwargs)

        def unshard(method: Any, *args: Any, **kwargs: Any) -> Any:
            handle = on_weights(method, *args, **kwargs)
            if self._is_in_action or not kwargs.get("async_op"):
                return handle
            return SimpleNamespace(wait=partial(on_weights, lambda: handle and handle.wait()))

        on_weights = partial(self._action, "weights", stage, -1)
        wrappers: dict[str, Any] = {
            "forward_one_chunk": partial(chunk, "forward"),
            "backward_one_chunk": partial(chunk, "backward"),
            "backward_weight_one_chunk": partial(chunk, "backward_weight"),
        } | {name: on_weights for name in _REDUCTIONS if hasattr(stage, name)}
        _wrap(stage, wrappers, patches)
        for module in modules_of(stage.submod):
            if isinstance(module, FSDPModule):
                _wrap(module, {"unshard": unshard, "reshard": on_weights}, patches)

    def _stub(self, stage: TorchStage, patches: Patches) -> None:
        routes = Routes(stage.stage_index, topology.stage_ranks(stage), self._stage.has_backward)
        methods: dict[str, Any] = {
            "get_fwd_recv_ops": partial(routes.operations, False, False),
            "get_fwd_send_ops": partial(routes.operations, False, True),
            "get_bwd_recv_ops": partial(routes.operations, True, False),
            "get_bwd_send_ops": partial(routes.operations, True, True),
        }
        local = ("set_local_fwd_input", "set_local_bwd_input", "get_local_bwd_output")
        patches.update(stage, methods | dict.fromkeys(local, lambda *_: ()))
        if stage.is_last and self._schedule._loss_fn is not None:
            loss = torch.zeros(())
            patches.set(self._schedule, "_compute_loss", lambda *_, **__: loss)

    def _action(
        self, kind: str, stage: TorchStage, microbatch: int, run: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_in_action:
            return run(*args, **kwargs)
        part = self._blocks.last_part if kind.startswith("backward") else 0
        self._begin({"kind": kind, "stage": stage.stage_index, "microbatch": microbatch}, part)
        if stage is not self._stage:
            return ()
        self._is_in_action = True
        result = run(*args, **kwargs)
        self._is_in_action = False
        return result

    def _post(self, transfers: list[Transfer], *_: Any, **__: Any) -> list[Any]:
        if not transfers:
            return []
        fields = ("boundary", "backward", "microbatch", "sends")
        described = [
            {name: getattr(each, name) for name in fields}
            | {"bytes": sum(tensor.nbytes for tensor in each.tensors)}
            for each in transfers
        ]
        wait = partial(self._begin, {"kind": "wait", "post": len(self.actions)})
        self._begin({"kind": "post", "transfers": described})
        # Like a back end's work, this keeps its tensors for as long as the schedule keeps it.
        return [SimpleNamespace(wait=wait, held=[(t.tensors, t.fill()) for t in transfers])]

    def _begin(self, action: dict[str, Any], part: int = 0) -> None:
        self.actions.append(action)
        self._mark(part)

    def _mark(self, part: int) -> None:
        self.intervals.append((len(self.actions) - 1, part))
        self._meter.mark()

    def _enter(self, part: int, is_gradient: bool) -> None:
        kind, current = self.actions[-1]["kind"], self.intervals[-1][1]
        if kind == "forward" and not is_gradient:
            if part != current + 1:
                self._blocks.obstacle = _OUT_OF_ORDER
            self._has_passed_blocks |= part == self._blocks.last_part
            self._mark(part)
        # A split backward finds weight gradients in no order, except on the first stage.
        elif (
            kind != "forward"
            and part < current
            and (kind != "backward_weight" or self._stage.is_first)
        ):
            self._mark(part)


def _wrap(owner: Any, wrappers: dict[str, Any], patches: Patches) -> None:
    """Each wrapper takes the method that it replaces, and then that method's arguments."""
    patches.update(owner, {name: partial(w, getattr(owner, name)) for name, w in wrappers.items()})
