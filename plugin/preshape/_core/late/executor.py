"""Performs the step machine's actions for such a trainer. It primes with the trainer's forward."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..._live import parallel
from ..._live.arguments import Arguments
from ..._live.key import modules_of
from ..._native import Error, call
from ..._tensors import Layouts, type_of
from .. import codec
from ..actions import Prime
from ..channel import PeerOps
from ..codec import Payload
from ..executor import Executor
from ..host import Stage, Step
from ..pipeline import Pipeline
from ..priming.inputs import invent
from ..priming.replicas import Replicas
from ..priming.run import differentiable, forked_random_state
from ..priming.values import TensorValues
from ..recorder import is_capturing
from .batches import Replay, is_iterator
from .first_inputs import watching
from .host import LateHost

_NO_ARGUMENTS = Arguments((), {})
# The trainer posts the transfers, so the P2POps only carry tensors, and keep no group alive.
_TENSORS_ONLY = PeerOps({}, {})


class LateExecutor(Executor):
    host: LateHost

    def __init__(
        self, pipeline: Pipeline, host: LateHost, may_prime: bool, obstacle: str = ""
    ) -> None:
        """`may_prime` is true in the first step of each mode under PRESHAPE_PRIME=1."""
        given = {stage.index: [_NO_ARGUMENTS] * host.microbatches for stage in host.stages}
        step = Step(host.training, given, captured=is_capturing(host.stages[0].device))
        step.prime_obstacle = _obstacle(host) if may_prime else "only a first step is primed"
        step.obstacle = obstacle
        super().__init__(pipeline, host, step)
        self._may_prime, ranks = may_prime, pipeline.stage_ranks
        # By the id of the trainer's iterator, which stages may share.
        self.replays: dict[int, Replay] = {}
        for index, state in pipeline.states.items():
            state.peers = state.peers or [
                _TENSORS_ONLY if 0 <= other < len(ranks) and ranks[other] != ranks[index] else None
                for other in (index - 1, index + 1)
            ]

    def iterators(self) -> list[Any]:
        """Those with which the step must run."""
        replays, given = self.replays, self.host.iterators
        return [replays[id(each)].remaining() if id(each) in replays else each for each in given]

    def read_ahead(self, iterator: Any) -> Any:
        if not is_iterator(iterator):
            return iterator
        replay = Replay(iterator, self.host.stages[0].device)
        return self.replays.setdefault(id(iterator), replay).ahead()

    def replicas(self) -> Replicas:
        return Replicas(
            (), self.step.training, self.host.replica_groups() if self._may_prime else []
        )

    def prime_run(self, stages: Sequence[Stage], first: Prime) -> LatePrimeRun:
        return LatePrimeRun(self)

    def _key(self, index: int) -> dict[str, Any]:
        """A stale entry costs such a trainer one step's headers, and so does a miss. The full key,
        which reads all the stage's code and state, would cost more."""
        names = [type(module).__name__ for module in modules_of(self._stages[index].module)]
        parts = self.host.boundary_settings() | {"version of preshape": call("version")}
        parts["module tree"] = hashlib.sha256(ascii(names).encode()).hexdigest()[:32]
        return {
            "label": f"stage {index} of {len(self._pipeline.stage_ranks)} ({names[0]})",
            "parts": [(name, ascii(value)) for name, value in parts.items()],
            "obstacle": "",
        }


def _obstacle(host: LateHost) -> str:
    for iterator in host.iterators:
        if iterator is not None and not is_iterator(iterator):
            return f"the data comes from a {type(iterator).__name__}, which is not an iterator"
    # The other ranks of a tensor-parallel group often get the batch from its first.
    reads = host.stages[0].index == 0 and host.replica_groups()[0].rank() == 0
    if reads and host.iterators[0] is None:
        return "the first stage has no data iterator, so a batch could not be put back"
    return host.prime_obstacle(now=True)


class LatePrimeRun:
    """Each stage's forward runs in turn, without the loss, and then their backwards in reverse."""

    def __init__(self, executor: LateExecutor) -> None:
        self._host = host = executor.host
        self._machine, self._replicas = executor.machine, executor.replicas()
        ahead = {id(each): executor.read_ahead(each) for each in host.iterators}
        pairs = zip(host.stages, host.iterators, strict=True)
        self._batches = {stage.index: ahead[id(iterator)] for stage, iterator in pairs}
        self._results: list[tuple[Stage, Any]] = []
        self._has_guessed = False
        modules = [module for stage in host.stages for module in modules_of(stage.module)]
        buffers = [t for module in modules for t in module._buffers.values() if t is not None]
        with ExitStack() as stack:
            stack.callback(TensorValues(buffers, (), ()).restore, buffers)
            for module in modules:
                stack.callback(module._buffers.update, dict(module._buffers))
            stack.enter_context(parallel.gradients_set_aside(parallel.trained_parameters(modules)))
            stack.enter_context(forked_random_state(host.stages[0].device))
            stack.enter_context(host.probing())
            stack.callback(torch.clear_autocast_cache)
            self._undo = stack.pop_all()

    def forward(
        self, stage: Stage, layouts: Layouts, action: Prime, is_last: bool
    ) -> tuple[Payload | None, list[int]]:
        """Returns the output's type, or None after a failure."""
        result: Any = None

        def work() -> None:
            nonlocal result
            if action.received is None:
                raise Error("preshape: an earlier stage failed")
            tensors = invent(layouts, action.received.signature, action.integers)
            received = tensors[0].requires_grad_() if tensors else None
            trunk = self._host.trunk() if stage.index == 0 else None
            with watching(trunk, self._guess):
                result = self._host.forward(stage, received, self._batches[stage.index], False)

        if not self._call(stage, work):
            return None, []
        self._results.append((stage, result))
        signature = [] if is_last else [type_of(result, False)]
        return Payload(signature), [0] * len(signature)

    def finish(self) -> tuple[None, bool]:
        """The run undoes its own changes, and so leaves the machine nothing to restore."""
        while self._results and self._host.training:
            stage, result = self._results.pop()
            self._call(stage, partial(backward_on_zeros, result))
        self._results.clear()
        self.close()
        return None, True

    def close(self) -> None:
        self._undo.close()

    def _guess(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = next(iter(tree_leaves((args, kwargs))), None)
        if isinstance(first, torch.Tensor) and first.is_floating_point() and not self._has_guessed:
            self._has_guessed = True
            self._machine.call("guess", codec.payload_text(Payload([type_of(first, False)])))

    def _call(self, stage: Stage, work: Any) -> bool:
        if (failure := self._replicas.call(work)) is not None:
            call("warn", f"stage {stage.index} could not be primed: {failure}")
        return failure is None


def backward_on_zeros(result: Any) -> None:
    if roots := differentiable(result):
        torch.autograd.backward(roots, [torch.zeros_like(root) for root in roots])
