"""Makes a PipelineStage send and receive whatever its module returns, for one step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe
from torch.utils._pytree import tree_leaves

from .._native import Error
from .._nesting import Flat, arguments_of, flatten, unflatten
from .._patches import Patches
from .._tensors import Layouts, TensorType, dense, nameable, type_of
from .adapters import Adapter
from .adapters.shape_exchange import CARRIED
from .machine import BACKWARD, FORWARD, Hop, Machine, Perform
from .port import Port

_FORWARDS = ("forward_one_chunk", "forward_maybe_with_nosync")
_BACKWARDS = ("backward_one_chunk", "backward_weight_one_chunk")
_NEVER_SPLIT = (ScheduleGPipe, Schedule1F1B)
_FLAT = Flat(())


class Carrier:
    """Its methods take the place of the stage's own, which have the same names.

    PyTorch sees only flat tuples of tensors: outputs are nested and taken apart around the module.
    """

    def __init__(
        self,
        stage: Any,
        adapter: Adapter,
        machine: Machine,
        perform: Perform,
        layouts: Layouts,
        ports: tuple[Port | None, Port | None],
    ) -> None:
        """`ports` lead upstream and downstream; None where that stage is on this rank or absent."""
        self._stage, self._adapter, self._layouts = stage, adapter, layouts
        self._machine, self._perform = machine, perform
        self._upstream, self._downstream = ports
        self._index, self._training = stage.stage_index, stage.has_backward
        self._is_first, self._is_last = stage.is_first, stage.is_last
        # By microbatch: the types of the tensors that came and went.
        self._inputs: dict[int, Sequence[TensorType]] = {}
        self._outputs: dict[int, Sequence[TensorType]] = {}
        self._alike: Sequence[TensorType] | None = None
        self._buffers: dict[tuple[int, int], list[torch.Tensor]] = {}
        self._posted_gradients: dict[int, Sequence[TensorType]] = {}
        # The transfers of outputs that do not travel as they are.
        self._repacked: dict[int, list[torch.Tensor]] = {}
        # The forward that is under way: how its inputs are nested, and what it returned.
        self._form = _FLAT
        self._returned: tuple[Any, Flat | Error] | None = None
        # The microbatches whose backward ran in one piece though the schedule splits it.
        self._whole: set[int] = set()
        self._backwards = 0

    def install(self, schedule: Any, patches: Patches) -> None:
        stage = self._stage
        wrapped = _FORWARDS if type(schedule) in _NEVER_SPLIT else _FORWARDS + _BACKWARDS
        self._own = {name: getattr(stage, name) for name in (*wrapped, "get_fwd_send_ops")}
        patches.update(stage, {name: getattr(self, name) for name in CARRIED + wrapped})
        targets = [] if self._downstream is None else [self._index + 1]
        patches.set(stage, "act_send_info", defaultdict(targets.copy))
        patches.set(stage, "chunks", schedule._n_microbatches)
        self._adapter.take_over(stage, patches)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if self._upstream is None:
            return []
        if (kinds := self._alike) is None:
            alike, kinds = self._machine.receives(
                (self._index, FORWARD, fwd_chunk_id), self._perform
            )
            self._alike = kinds if alike else None
        self._inputs[fwd_chunk_id] = kinds
        buffers = self._buffers[FORWARD, fwd_chunk_id] = self._upstream.buffers(kinds)
        return self._upstream.receives(buffers)

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        tensors = flatten(prev_stage_outputs).tensors
        self._inputs[mb_index] = kinds = [type_of(t, self._training) for t in tensors]
        for tensor, kind in zip(tensors, kinds, strict=True):
            if kind.sharding is not None:
                self._layouts.remember(tensor, kind.sharding)
        self._buffers[FORWARD, mb_index] = [dense(tensor).detach() for tensor in tensors]

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> tuple[torch.Tensor, ...]:
        hop = self._index, FORWARD, fwd_chunk_id
        tensors, self._form = self._buffers.pop((FORWARD, fwd_chunk_id)), _FLAT
        crossing = self._machine.arrival(hop, self._perform)
        if crossing is not None:
            self._inputs[fwd_chunk_id], self._form = crossing.actual
            if self._upstream is not None:
                tensors = self._upstream.unpack(hop, tensors, crossing)
        for number, kind in enumerate(self._inputs[fwd_chunk_id]):
            if kind.sharding is not None:
                tensors[number] = self._layouts.wrap(tensors[number], kind)
            tensors[number].requires_grad_(kind.gradient)
        return tuple(tensors)

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        if self._form.nesting:
            args = unflatten(self._form._replace(tensors=args))
        result = self._own["forward_maybe_with_nosync"](*args, **kwargs)
        if not self._is_last:
            # The error is raised later, since PyTorch would bury one that came out of the forward.
            flat = _flattened(result)
            self._returned = result, flat
            return () if isinstance(flat, Error) else tuple(flat.tensors)
        if type(result) is torch.Tensor or all(
            isinstance(x, torch.Tensor) for x in arguments_of(result)
        ):
            return result
        self._returned = result, _FLAT
        return tuple(item for item in tree_leaves(result) if isinstance(item, torch.Tensor))

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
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
        hop = self._index, FORWARD, fwd_chunk_id
        kinds = self._outputs[fwd_chunk_id] = self._types_to_send(flat.tensors, self._downstream)
        crossing = self._machine.send(hop, kinds, flat)
        if crossing is not None:
            self._outputs[fwd_chunk_id] = crossing.actual.kinds
            if self._downstream is not None:
                self._repacked[fwd_chunk_id] = self._downstream.pack(hop, flat.tensors, crossing)
        return result

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if self._downstream is None:
            return []
        # PyTorch frees the outputs once it has seen them leave, so it is asked in any case.
        operations = self._own["get_fwd_send_ops"](fwd_chunk_id)
        if fwd_chunk_id in self._repacked:
            return self._downstream.sends(self._repacked.pop(fwd_chunk_id))
        for operation in operations[:]:
            operation.tensor = tensor = dense(operation.tensor)
            if not tensor.numel():
                operations.remove(operation)
        return operations

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self._downstream is None or not self._training:
            return []
        # A plain tensor's gradient has its type, so the machine has nothing to decide.
        kinds, sharded = _with_gradients(self._outputs[bwd_chunk_id])
        if sharded:
            _, kinds = self._machine.receives((self._index, BACKWARD, bwd_chunk_id), self._perform)
            self._posted_gradients[bwd_chunk_id] = kinds
        buffers = self._buffers[BACKWARD, bwd_chunk_id] = self._downstream.buffers(kinds)
        return self._downstream.receives(buffers)

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        self._buffers[BACKWARD, mb_index] = list(next_stage_bwd_outputs)

    def _retrieve_recv_grads(self, bwd_chunk_id: int) -> tuple[torch.Tensor | None, ...]:
        tensors = self._buffers.pop((BACKWARD, bwd_chunk_id))
        if self._downstream is not None and bwd_chunk_id in self._posted_gradients:
            kinds = self._posted_gradients.pop(bwd_chunk_id)
            hop = self._index, BACKWARD, bwd_chunk_id
            if (crossing := self._machine.arrival(hop, self._perform)) is not None:
                tensors = self._downstream.unpack(hop, tensors, crossing)
                kinds = crossing.actual.kinds
            tensors = [self._layouts.wrap(*pair) for pair in zip(tensors, kinds, strict=True)]
        gradients = iter(tensors)
        return tuple([next(gradients) if k.gradient else None for k in self._outputs[bwd_chunk_id]])

    def get_local_bwd_output(self, mb_index: int) -> tuple[torch.Tensor, ...]:
        """The gradients that travel back."""
        if not self._training:
            return ()
        gradients = self._stage.bwd_cache.pop(mb_index, ())
        return tuple(
            [
                self._layouts.zero_gradient(kind) if gradient is None else _strided(gradient)
                for gradient, kind in zip(gradients, self._inputs[mb_index], strict=False)
                if kind.gradient
            ]
        )

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self._upstream is None or not self._training:
            return []
        gradients: Sequence[torch.Tensor] = self.get_local_bwd_output(bwd_chunk_id)
        if _with_gradients(self._inputs[bwd_chunk_id])[1]:
            hop: Hop = self._index, BACKWARD, bwd_chunk_id
            gradients = [nameable(gradient) for gradient in gradients]
            kinds = self._types_to_send(gradients, self._upstream)
            crossing = self._machine.send(hop, [k._replace(gradient=True) for k in kinds], _FLAT)
            if crossing is not None:
                gradients = self._upstream.pack(hop, gradients, crossing)
        return self._upstream.sends([dense(gradient) for gradient in gradients])

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, **options: Any
    ) -> None:
        self._backwards += 1
        if not full_backward and self._training and not self._can_split(bwd_chunk_id):
            self._whole.add(bwd_chunk_id)
            full_backward, options["last_backward"] = True, self._backwards == self._stage.chunks
        self._own["backward_one_chunk"](
            bwd_chunk_id, loss=loss, full_backward=full_backward, **options
        )

    def backward_weight_one_chunk(self, bwd_chunk_id: int, **options: Any) -> None:
        if bwd_chunk_id not in self._whole:
            self._own["backward_weight_one_chunk"](bwd_chunk_id, **options)

    def _can_split(self, microbatch: int) -> bool:
        """PyTorch's split backward finds weight gradients only on its way to input gradients."""
        if self._is_first or self._stage.dw_builder:
            return True
        if not (self._adapter.splits_at_views or self._is_last):
            returned, _ = self._stage.fwd_cache[microbatch]
            if any(item._is_view() for item in returned):
                return False
        inputs = [kind.gradient for kind in self._inputs[microbatch]]
        outputs = [kind.gradient for kind in self._outputs.get(microbatch, ())]
        return any(inputs) and (self._adapter.splits_around_constants or all(inputs + outputs))

    def _types_to_send(
        self, tensors: Sequence[torch.Tensor], port: Port | None
    ) -> list[TensorType]:
        kinds = []
        for tensor in tensors:
            kinds.append(kind := type_of(tensor, self._training))
            if kind.sharding is not None and port is not None:
                port.check_shard(tensor, kind)
        return kinds


def _with_gradients(kinds: Sequence[TensorType]) -> tuple[list[TensorType], bool]:
    """Also whether one of them is a DTensor."""
    found, sharded = [], False
    for kind in kinds:
        if kind.gradient:
            found.append(kind)
            sharded |= kind.sharding is not None
    return found, sharded


def _flattened(result: Any) -> Flat | Error:
    try:
        return flatten(result)
    except Error as error:
        return error


def _strided(gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.layout is torch.strided else gradient.to_dense()
