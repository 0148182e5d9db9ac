"""Primes a rank's stages, in step with the ranks of other pipelines that share them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .._live import parallel
from .._live.arguments import Arguments
from .._live.key import modules_of
from .._live.prime import Rehearsal, invent, is_compiled
from .._native import Error, call
from .._nesting import arguments_of
from .._patches import Patches
from .._tensors import Layouts, TensorType, type_of
from .adapters import Adapter
from .links import Links
from .machine import Priming, StageStep
from .topology import stages_of
from .words import Payload

# For each module, whether it has had its first training step and its first evaluation step.
_warm: MutableMapping[Any, set[bool]] = weakref.WeakKeyDictionary()
_COLLECTIVES = ("allreduce", "allgather", "all_gather", "alltoall", "all_to_all", "reduce")
_COLLECTIVES += ("broadcast", "scatter", "gather", "send", "recv", "barrier")


class Primer:
    def __init__(self, adapter: Adapter, policy: int, samples: Any) -> None:
        self._adapter, self._policy, self._samples = adapter, policy, samples
        self._opened: set[bool] = set()

    def wants(self, stage: Any) -> bool:
        if self._policy != Priming.AUTO:
            return self._policy == Priming.ALWAYS
        return torch.device(stage.device).type != "cpu" or is_compiled(stage.submod)

    def describe(self, schedule: Any, stage: Any, step: StageStep) -> None:
        """Fills in what the machine needs to choose the stages."""
        training = schedule._has_backward
        if training not in self._opened:
            step.worth_priming = training not in _warm.get(stage.submod, ()) and self.wants(stage)
            step.stock_probes = self._stock_probes(stage, training)
            step.has_sample = self._sample(stage) is not None

    def prime(
        self,
        schedule: Any,
        received: dict[int, Payload],
        given: dict[int, Arguments],
        arguments: dict[str, Any],
    ) -> None:
        training, stages = schedule._has_backward, stages_of(schedule)
        samples = {
            stage: self._checked_sample(stage, received[stage.stage_index].kinds)
            for stage in stages
            if stage.stage_index in received
        }
        for stage in stages:
            index, modules = stage.stage_index, modules_of(stage.submod)
            peers, rehearsal = parallel.peer_groups(modules, training), None
            if index in received and not parallel.holds_unreduced_gradients(modules):
                inputs = received[index], samples[stage], given[index]
                try:
                    rehearsal = self._rehearsal(schedule, stage, *inputs, arguments)
                except Exception as error:
                    _warn(stage, error)
            # Ranks that share a stage all prime it or none, or their collectives would not match.
            if _unanimous(peers, rehearsal is not None) and rehearsal is not None:
                with (
                    parallel.gradients_set_aside(parallel.trained_parameters(modules)),
                    self._adapter.probing(schedule, [stage]),
                ):
                    _run(rehearsal, peers)
            _warm.setdefault(stage.submod, set()).add(training)
        self._opened.add(training)

    def _stock_probes(self, stage: Any, training: bool) -> bool:
        first = not self._opened or self._adapter.probes_again()
        return first and not self._adapter.declares(stage, training)

    def _rehearsal(
        self,
        schedule: Any,
        stage: Any,
        received: Payload,
        sample: list[torch.Tensor] | None,
        given: Arguments,
        arguments: dict[str, Any],
    ) -> Rehearsal:
        if sample is None:
            tensors = invent(Layouts(stage, {}), received.kinds)
        else:
            dense = torch.contiguous_format
            tensors = [t.detach().to(stage.device, copy=True, memory_format=dense) for t in sample]
        for tensor, kind in zip(tensors, received.kinds, strict=True):
            tensor.requires_grad_(kind.gradient)
        probed = self._stock_probes(stage, schedule._has_backward)
        loss, state, function = None, None, schedule._loss_fn
        # Nothing has shown that the loss changes no state, so it runs only where it may.
        permitted = (probed and schedule._has_backward) or self._policy == Priming.ALWAYS
        if stage.is_last and function is not None and arguments.get("target_mbs") and permitted:
            own = (getattr(schedule, "_loss_kwarg_mbs", None) or [{}])[0]
            options = {**(arguments.get("loss_kwargs") or {}), **own}
            loss = partial(_loss, function, arguments["target_mbs"][0], options)
            state = loss.args, getattr(function, "__self__", None)
        return Rehearsal(
            stage,
            partial(self._adapter.forward, stage),
            received.form._replace(tensors=tensors),
            given,
            loss,
            state,
            _splits_backward(schedule) and not stage.is_first,
            probed,
        )

    def _sample(self, stage: Any) -> Any:
        samples = self._samples
        sample = samples.get(stage.stage_index) if isinstance(samples, Mapping) else samples
        return None if stage.is_first else sample

    def _checked_sample(self, stage: Any, kinds: Any) -> list[torch.Tensor] | None:
        if (sample := self._sample(stage)) is None:
            return None
        tensors = list(arguments_of(sample))
        if not all(isinstance(item, torch.Tensor) for item in tensors):
            raise Error(f"preshape: prime_inputs for stage {stage.stage_index} must be tensors")
        found, expected = _text(map(type_of, tensors)), _text(kinds)
        if found != expected:
            raise Error(
                f"preshape: stage {stage.stage_index} receives {expected}, but prime_inputs has {found}"
            )
        return tensors


def _text(kinds: Iterator[TensorType]) -> str:
    return ", ".join(
        f"{kind.to_json()['dtype']} {list(kind.shape)}{kind.sharding or ''}" for kind in kinds
    )


def _loss(function: Any, target: Any, options: dict[str, Any], output: Any) -> torch.Tensor:
    return function(output, target, **options)


def _splits_backward(schedule: Any) -> bool:
    order = getattr(schedule, "pipeline_order_with_comms", None) or schedule.pipeline_order or {}
    actions = [action for actions in order.values() for action in actions if action is not None]
    parts = [part for action in actions for part in action.sub_actions or (action,)]
    return any(part.computation_type.name == "BACKWARD_INPUT" for part in parts)


def _unanimous(peers: list[dist.ProcessGroup], answer: bool) -> bool:
    for group in peers:
        answer = all(Links.of(group).exchange(answer))
    return answer


def _warn(stage: Any, error: Exception) -> None:
    cause = str(error).removeprefix("preshape: ").strip().partition("\n")[0]
    call("warn", f"stage {stage.stage_index} could not be primed: {type(error).__name__}: {cause}")


def _run(rehearsal: Rehearsal, peers: list[dist.ProcessGroup]) -> None:
    """A failure costs only the priming, if the peers have all made the same collectives."""
    before, failure = [group._get_sequence_number_for_group() for group in peers], None
    try:
        with _only_among(peers):
            rehearsal.run()
    except Exception as error:
        _warn(rehearsal.stage, error)
        failure = str(error).partition("\n")[0]
    for group, start in zip(peers, before, strict=True):
        made = group._get_sequence_number_for_group() - start
        counts, failures = zip(*Links.of(group).exchange([made, failure]), strict=True)
        if len(set(counts)) > 1 and any(each is not None for each in failures):
            raise Error(
                f"preshape: priming stage {rehearsal.stage.stage_index} failed between two of its "
                f"collectives ({next(filter(None, failures), '')}); set PRESHAPE_PRIME=0"
            )


@contextmanager
def _only_among(peers: list[dist.ProcessGroup]) -> Iterator[None]:
    """Ends the run before a collective with ranks that have not agreed to prime."""
    agreed = {dist.get_rank()}.union(*map(dist.get_process_group_ranks, peers))
    thread = threading.get_ident()

    def checked(method: Any) -> Any:
        def check(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            ours = threading.get_ident() == thread or torch._C._current_graph_task_id() >= 0
            if ours and not agreed.issuperset(dist.get_process_group_ranks(group)):
                raise Error(
                    "preshape: it runs a collective of its own, with ranks that may not prime"
                )
            return method(group, *args, **kwargs)

        return check

    with Patches() as patches:
        for name in list(vars(dist.ProcessGroup)):
            if name.lstrip("_").startswith(_COLLECTIVES):
                patches.set(dist.ProcessGroup, name, checked(getattr(dist.ProcessGroup, name)))
        yield
