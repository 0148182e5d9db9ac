"""The tensors that one stage receives and sends in one step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from .._nesting import PLAIN_TUPLE, Flat, Structure
from .._tensors import Layouts, TensorType, local_part, nameable, type_of
from .channel import PeerChannel
from .codec import Payload
from .machine import Machine, Perform
from .priming.hints import CompileHints


class StageTransfers:
    """For each microbatch, a host calls these in order, and posts the P2POps that it gets:

        input_receives, inputs, (forward), note_outputs, output_sends,
        gradient_receives, output_gradients, (backward), input_gradients, gradient_sends

    If the neighbour is on the same rank there are no P2POps, and the host passes the tensors to
    `put_inputs` or `put_gradients` of the receiving stage.
    """

    def __init__(
        self,
        index: int,
        training: bool,
        machine: Machine,
        perform: Perform,
        layouts: Layouts,
        channels: Sequence[PeerChannel | None],
        hints: CompileHints | None,
    ) -> None:
        """`channels` lead upstream and downstream; None if that stage is local or absent."""
        self._index, self._training, self._layouts = index, training, layouts
        self._machine, self._perform, self.hints = machine, perform, hints
        self._upstream, self._downstream = channels
        # These are by microbatch.
        self.input_types: dict[int, Sequence[TensorType]] = {}
        self.output_types: dict[int, Sequence[TensorType]] = {}
        self._inputs: dict[int, list[torch.Tensor]] = {}
        self._gradients: dict[int, list[torch.Tensor]] = {}
        self._sharded_gradients: dict[int, Sequence[TensorType]] = {}
        # What to send in place of outputs that do not travel as they are.
        self._repacked: dict[int, list[torch.Tensor]] = {}
        # The receives of every microbatch, if the machine has said that they are alike.
        self._alike: Sequence[TensorType] | None = None

    def input_receives(self, microbatch: int) -> list[dist.P2POp]:
        if self._upstream is None:
            return []
        if (signature := self._alike) is None:
            hop = self._index, False, microbatch
            alike, signature = self._machine.receives(hop, self._perform)
            self._alike = signature if alike else None
        self.input_types[microbatch] = signature
        self._inputs[microbatch], receives = self._upstream.receives(signature)
        return receives

    def put_inputs(self, microbatch: int, tensors: Sequence[torch.Tensor]) -> None:
        self.input_types[microbatch] = signature = [type_of(t, self._training) for t in tensors]
        for tensor, each in zip(tensors, signature, strict=True):
            if each.sharding is not None:
                self._layouts.remember(tensor, each.sharding)
        self._inputs[microbatch] = [local_part(tensor).detach() for tensor in tensors]

    def inputs(self, microbatch: int) -> tuple[list[torch.Tensor], Structure]:
        """Call it once the receives have completed."""
        hop = self._index, False, microbatch
        tensors, structure = self._inputs.pop(microbatch), PLAIN_TUPLE
        if (crossing := self._machine.arrival(hop, self._perform)) is not None:
            self.input_types[microbatch], structure = crossing.actual
            if self._upstream is not None:
                tensors = self._upstream.unpack(hop, tensors, crossing)
        if self.hints is not None and microbatch == 0:
            self.hints.report_ranges(self._index, tensors)
        for number, each in enumerate(self.input_types[microbatch]):
            if each.sharding is not None:
                tensors[number] = self._layouts.wrap(tensors[number], each)
            tensors[number].requires_grad_(each.gradient)
        return tensors, structure

    def note_outputs(self, microbatch: int, outputs: Flat) -> None:
        hop = self._index, False, microbatch
        signature = self._signature(outputs.tensors, self._downstream)
        self.output_types[microbatch] = signature
        if (crossing := self._machine.send(hop, Payload(signature, outputs.structure))) is not None:
            self.output_types[microbatch] = crossing.actual.signature
            if self._downstream is not None:
                self._repacked[microbatch] = self._downstream.pack(hop, outputs.tensors, crossing)

    def output_sends(self, microbatch: int, tensors: Sequence[torch.Tensor]) -> list[dist.P2POp]:
        if self._downstream is None:
            return []
        return self._downstream.sends(self._repacked.pop(microbatch, tensors))

    def gradient_receives(self, microbatch: int) -> list[dist.P2POp]:
        if self._downstream is None or not self._training:
            return []
        # A plain tensor's gradient has its type, so the machine has nothing to decide.
        signature, sharded = _with_gradients(self.output_types[microbatch])
        if sharded:
            _, signature = self._machine.receives((self._index, True, microbatch), self._perform)
            self._sharded_gradients[microbatch] = signature
        self._gradients[microbatch], receives = self._downstream.receives(signature)
        return receives

    def put_gradients(self, microbatch: int, gradients: Sequence[torch.Tensor]) -> None:
        self._gradients[microbatch] = list(gradients)

    def output_gradients(self, microbatch: int) -> tuple[torch.Tensor | None, ...]:
        """One item for each output. Call it once the receives have completed."""
        tensors = self._gradients.pop(microbatch)
        if self._downstream is not None and microbatch in self._sharded_gradients:
            hop, signature = (
                (self._index, True, microbatch),
                self._sharded_gradients.pop(microbatch),
            )
            if (crossing := self._machine.arrival(hop, self._perform)) is not None:
                tensors = self._downstream.unpack(hop, tensors, crossing)
                signature = crossing.actual.signature
            tensors = [self._layouts.wrap(*pair) for pair in zip(tensors, signature, strict=True)]
        found = iter(tensors)
        return tuple([next(found) if t.gradient else None for t in self.output_types[microbatch]])

    def input_gradients(
        self, microbatch: int, gradients: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor]:
        """Takes one item for each input, and returns those that travel back."""
        travelling = []
        for gradient, each in zip(gradients, self.input_types[microbatch], strict=False):
            if not each.gradient:
                continue
            if gradient is None:
                gradient = self._layouts.zero_gradient(each)
            elif gradient.dtype is not each.dtype or gradient.layout is not torch.strided:
                gradient = gradient.to_dense().to(each.dtype)
            travelling.append(gradient)
        return travelling

    def gradient_sends(self, microbatch: int, gradients: list[torch.Tensor]) -> list[dist.P2POp]:
        """Takes what `input_gradients` returned."""
        if self._upstream is None:
            return []
        if _with_gradients(self.input_types[microbatch])[1]:
            hop, gradients = (self._index, True, microbatch), list(map(nameable, gradients))
            signature = [
                t._replace(gradient=True) for t in self._signature(gradients, self._upstream)
            ]
            if (crossing := self._machine.send(hop, Payload(signature))) is not None:
                gradients = self._upstream.pack(hop, gradients, crossing)
        return self._upstream.sends(gradients)

    def _signature(
        self, tensors: Sequence[torch.Tensor], channel: PeerChannel | None
    ) -> list[TensorType]:
        signature = []
        for tensor in tensors:
            signature.append(each := type_of(tensor, self._training))
            if each.sharding is not None and channel is not None:
                channel.check_shard(tensor, each)
        return signature


def _with_gradients(signature: Sequence[TensorType]) -> tuple[Sequence[TensorType], bool]:
    """Returns the tensors that get a gradient, and whether one of them is a DTensor."""
    found, sharded = [], False
    for each in signature:
        if each.gradient:
            found.append(each)
            sharded |= each.sharding is not None
    return found, sharded
