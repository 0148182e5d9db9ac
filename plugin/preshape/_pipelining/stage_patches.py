"""Makes a PipelineStage send and receive whatever its module returns, for one step."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe
from torch.utils._pytree import tree_leaves

from .._core.machine import Machine
from .._core.transfers import StageTransfers
from .._native import Error
from .._nesting import PLAIN_TUPLE, Flat, Structure, arguments_of, flatten, unflatten
from .._patches import Patches
from .host import ScheduleHost
from .topology import TorchStage
from .versions import TRANSFER_METHODS

_FORWARDS = ("forward_one_chunk", "forward_maybe_with_nosync")
_BACKWARDS = ("backward_one_chunk", "backward_weight_one_chunk")
_NEVER_SPLIT = (ScheduleGPipe, Schedule1F1B)


class StagePatches:
    """Its methods take the place of the stage's own, which have the same names.

    PyTorch sees only flat tuples of tensors. Inputs are nested just before the module is called,
    and outputs are taken apart just after.
    """

    def __init__(
        self,
        stage: TorchStage,
        host: ScheduleHost,
        transfers: dict[int, StageTransfers],
        machine: Machine,
    ) -> None:
        """`transfers` has an item for each local stage."""
        self._stage, self._host, self._machine = stage, host, machine
        self._index, self._is_last = stage.stage_index, stage.is_last
        self._transfers, self._local = transfers[self._index], transfers
        # For the forward that is under way: how its inputs are nested, and what it returned.
        self._structure = PLAIN_TUPLE
        self._returned: tuple[Any, Flat | Error] | None = None
        # The microbatches whose backward ran in one piece, though the schedule splits it.
        self._whole: set[int] = set()
        self._backwards = 0

    def install(self, patches: Patches) -> None:
        stage, schedule = self._stage, self._host.schedule
        wrapped = _FORWARDS if type(schedule) in _NEVER_SPLIT else _FORWARDS + _BACKWARDS
        self._own = {name: getattr(stage, name) for name in wrapped}
        fields = {name: getattr(self, name) for name in TRANSFER_METHODS + wrapped}
        fields["chunks"] = schedule._n_microbatches
        patches.update(stage, fields | self._host.version.unprobed_fields(stage))

    @property
    def input_structure(self) -> Structure:
        """How the inputs of the latest forward were nested."""
        return self._structure

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._transfers.input_receives(fwd_chunk_id)

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        self._transfers.put_inputs(mb_index, flatten(prev_stage_outputs).tensors)

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> tuple[torch.Tensor, ...]:
        tensors, self._structure = self._transfers.inputs(fwd_chunk_id)
        if tensors and not tensors[0].requires_grad:
            self._host.stages[self._host.torch_stages.index(self._stage)].require_gradients(tensors)
        return tuple(tensors)

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        if self._structure.nesting:
            args = unflatten(Flat(args, self._structure))
        result = self._own["forward_maybe_with_nosync"](*args, **kwargs)
        if not self._is_last:
            # An error is raised later, since PyTorch would bury one that came out of the forward.
            flat = _flattened(result)
            self._returned = result, flat
            return () if isinstance(flat, Error) else tuple(flat.tensors)
        if type(result) is torch.Tensor or all(
            isinstance(x, torch.Tensor) for x in arguments_of(result)
        ):
            return result
        self._returned = result, Flat(())
        return tuple(item for item in tree_leaves(result) if isinstance(item, torch.Tensor))

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        if self._transfers.hints is not None:
            self._transfers.hints.apply(self._index, fwd_chunk_id)
        saved = len(self._stage.output_chunks)
        result = self._own["forward_one_chunk"](fwd_chunk_id, *args, **kwargs)
        returned, self._returned = self._returned, None
        if self._is_last:
            if returned is not None and len(self._stage.output_chunks) > saved:
                self._stage.output_chunks[-1] = returned[0]
            return result if returned is None else returned[0]
        result, flat = returned or (result, _flattened(result))
        if isinstance(flat, Error):
            error = Error(str(flat).replace("preshape: ", f"preshape: stage {self._index}: ", 1))
            self._machine.links.abort(error)
            raise error
        self._transfers.note_outputs(fwd_chunk_id, flat)
        return result

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if self._is_last:
            return []
        tensors = self._host.version.outputs_to_send(self._stage, fwd_chunk_id)
        # Some schedules send to a stage on their own rank, and never call set_local_fwd_input.
        if (local := self._local.get(self._index + 1)) is not None:
            local.put_inputs(fwd_chunk_id, [tensor.clone() for tensor in tensors])
        return self._transfers.output_sends(fwd_chunk_id, tensors)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._transfers.gradient_receives(bwd_chunk_id)

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        self._transfers.put_gradients(mb_index, next_stage_bwd_outputs)

    def _retrieve_recv_grads(self, bwd_chunk_id: int) -> tuple[torch.Tensor | None, ...]:
        return self._transfers.output_gradients(bwd_chunk_id)

    def get_local_bwd_output(self, mb_index: int) -> tuple[torch.Tensor, ...]:
        return tuple(self._input_gradients(mb_index))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self._index == 0 or not self._stage.has_backward:
            return []
        gradients = self._input_gradients(bwd_chunk_id)
        if (local := self._local.get(self._index - 1)) is not None:
            local.put_gradients(bwd_chunk_id, gradients)
        return self._transfers.gradient_sends(bwd_chunk_id, gradients)

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, **options: Any
    ) -> None:
        self._backwards += 1
        if not full_backward and self._stage.has_backward and not self._can_split(bwd_chunk_id):
            self._whole.add(bwd_chunk_id)
            full_backward, options["last_backward"] = True, self._backwards == self._stage.chunks
        self._own["backward_one_chunk"](
            bwd_chunk_id, loss=loss, full_backward=full_backward, **options
        )

    def backward_weight_one_chunk(self, bwd_chunk_id: int, **options: Any) -> None:
        if bwd_chunk_id not in self._whole:
            self._own["backward_weight_one_chunk"](bwd_chunk_id, **options)

    def _input_gradients(self, microbatch: int) -> list[torch.Tensor]:
        if not self._stage.has_backward:
            return []
        return self._transfers.input_gradients(
            microbatch, self._stage.bwd_cache.pop(microbatch, ())
        )

    def _can_split(self, microbatch: int) -> bool:
        """PyTorch's split backward finds weight gradients only on its way to input gradients."""
        if self._index == 0 or self._stage.dw_builder:
            return True
        inputs = [each.gradient for each in self._transfers.input_types[microbatch]]
        outputs = [each.gradient for each in self._transfers.output_types.get(microbatch, ())]
        return any(inputs) and self._host.version.can_split(
            self._stage, microbatch, all(inputs + outputs)
        )


def _flattened(result: Any) -> Flat | Error:
    try:
        return flatten(result)
    except Error as error:
        return error
