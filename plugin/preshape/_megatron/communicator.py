"""Takes the place of P2PCommunicator._communicate for one step, and exchanges no shapes.

The transfers are those that Megatron posts for fixed shapes, in its order. Each wait here is for
something that Megatron's shape exchange would have waited for at the same point or earlier.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.pipeline_parallel import p2p_communication as p2p

from .._core.codec import Payload
from .._core.executor import Executor
from .._core.late.first_inputs import FirstInputs
from .._core.late.host import Attempt
from .._core.recorder import Recorder
from .._native import Error
from .._nesting import Flat
from .._tensors import type_of


class Communicator:
    def __init__(
        self, stock: Any, order: list[tuple[int, int]], executor: Executor, recorder: Recorder
    ) -> None:
        """`order` has the microbatch and the model chunk of each forward."""
        self._stock, self._executor, self._recorder = stock, executor, recorder
        self._transfers, self._machine = executor.transfers(), executor.machine
        self._empty = partial(torch.empty, device=executor.host.stages[0].device)
        indices, last = list(self._transfers), len(executor.host.stage_ranks()) - 1
        # Megatron does not say what a transfer is for, but each kind comes in the schedule's order.
        forwards = [(indices[chunk], microbatch) for microbatch, chunk in order]
        backwards = [(indices[-1 - chunk], microbatch) for microbatch, chunk in order]
        self._outputs = deque(hop for hop in forwards if hop[0] < last)
        self._inputs = deque(hop for hop in forwards if hop[0] > 0)
        self._output_gradients = deque(hop for hop in backwards if hop[0] < last)
        self._input_gradients = deque(hop for hop in backwards if hop[0] > 0)
        self.first_inputs = FirstInputs(self._machine)
        # A schedule may drop its last send without a wait, and Gloo would then cancel the send.
        self.last_send = _Pending(None)

    def communicate(
        self,
        *,
        tensor_send_next: torch.Tensor | None,
        tensor_send_prev: torch.Tensor | None,
        recv_prev: bool,
        recv_next: bool,
        tensor_shape: Any,
        wait_on_reqs: bool = True,
    ) -> tuple[torch.Tensor | None, torch.Tensor | None, Any]:
        began, stock = time.perf_counter(), self._stock
        # The note goes first, since the neighbour may need it before it can answer.
        sent = None if tensor_send_next is None else self._to_send(tensor_send_next)
        if tensor_send_prev is not None:
            self._check_gradient(tensor_send_prev)
        buffer = received = gradient = None
        if recv_prev:
            stage, microbatch = self._inputs.popleft()
            buffer = _tensor_of(self._transfers[stage].input_receives(microbatch))
            received = self._empty(0) if buffer is None else buffer
            arrive = partial(self._arrive, received, stage, microbatch)
        if recv_next:
            stage, microbatch = self._output_gradients.popleft()
            (kind,) = self._transfers[stage].output_types[microbatch]
            gradient = self._empty(kind.shape, dtype=kind.dtype, requires_grad=True)
        self._recorder.own_seconds += time.perf_counter() - began
        works = (p2p._batched_p2p_ops if stock.config.batch_p2p_comm else p2p._p2p_ops)(
            tensor_send_prev=tensor_send_prev,
            tensor_recv_prev=buffer,
            tensor_send_next=sent,
            tensor_recv_next=gradient,
            group=stock.pp_group,
            prev_pipeline_rank=stock.prev_rank,
            next_pipeline_rank=stock.next_rank,
        )
        if not wait_on_reqs:
            if recv_prev:
                works["recv_prev"] = _Pending(works.get("recv_prev"), arrive)
            if sent is not None:
                works["send_next"] = self.last_send = _Pending(works["send_next"])
            return received, gradient, works
        for work in works.values() if isinstance(works, dict) else works:
            work.wait()
        if recv_prev:
            arrive()
        if stock.config.batch_p2p_comm and stock.config.batch_p2p_sync:
            torch.cuda.synchronize()
        return received, gradient, None

    def shadow(self, attempt: Attempt, **arguments: Any) -> Any:
        """Lets Megatron exchange the shapes, and tells the machine what they were."""
        if (output := arguments["tensor_send_next"]) is not None:
            stage, microbatch = self._next_output()
            payload = Payload([type_of(output, False)])
            attempt(partial(self._machine.send, (stage, False, microbatch), payload))
        result = self._stock._communicate(**arguments)
        if arguments["recv_prev"]:
            stage, microbatch = self._inputs.popleft()
            hop = stage, False, microbatch
            attempt(partial(self._machine.arrival, hop, self._executor.perform))
        return result

    def _next_output(self) -> tuple[int, int]:
        self.first_inputs.microbatch += self._outputs[0][0] == 0
        return self._outputs.popleft()

    def _to_send(self, output: torch.Tensor) -> torch.Tensor | None:
        stage, microbatch = self._next_output()
        # Megatron may empty `output` while it is still in flight. An alias keeps its memory.
        tensors = [output.detach()]
        self._transfers[stage].note_outputs(microbatch, Flat(tensors))
        return _tensor_of(self._transfers[stage].output_sends(microbatch, tensors))

    def _arrive(self, received: torch.Tensor, stage: int, microbatch: int) -> None:
        """Megatron holds `received` already, so a correction replaces its contents."""
        began = time.perf_counter()
        (actual,), _ = self._transfers[stage].inputs(microbatch)
        if actual is not received:
            received.data = actual
        received.requires_grad_()
        self._recorder.own_seconds += time.perf_counter() - began

    def _check_gradient(self, gradient: torch.Tensor) -> None:
        stage, microbatch = self._input_gradients.popleft()
        (kind,) = self._transfers[stage].input_types[microbatch]
        if gradient.shape != kind.shape or gradient.dtype != kind.dtype:
            raise Error(
                f"preshape: stage {stage} received {kind.dtype} {list(kind.shape)} in microbatch "
                f"{microbatch}, but its gradient is {gradient.dtype} {list(gradient.shape)}"
            )


def _tensor_of(operations: list[Any]) -> torch.Tensor | None:
    return operations[0].tensor if operations else None


class _Pending:
    """A transfer that may be waited for more than once. `then` follows the first wait."""

    def __init__(self, work: Any, then: Callable[[], None] = lambda: None) -> None:
        self._steps = deque([then] if work is None else [work.wait, then])

    def wait(self) -> None:
        while self._steps:
            self._steps.popleft()()
