"""Primes a rank's stages, in step with the ranks of other pipelines that share them."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .._live import parallel
from .._live.arguments import Arguments
from .._live.dynamic import DynamicSizes
from .._live.key import modules_of
from .._live.prime import Run, invent
from .._native import Error, call
from .._nesting import arguments_of
from .._patches import Patches
from .._tensors import Layouts, TensorType, type_of
from .adapters import Adapter
from .links import Links
from .machine import Prime, Priming, Rehearsal, StageStep
from .topology import stages_of
from .warmth import warmth_of

_COLLECTIVES = (
    "allreduce",
    "allgather",
    "all_gather",
    "alltoall",
    "all_to_all",
    "reduce",
    "broadcast",
    "scatter",
    "gather",
    "send",
    "recv",
    "barrier",
)


class Primer:
    def __init__(self, adapter: Adapter, policy: int, samples: Any) -> None:
        self._adapter, self._policy, self._samples = adapter, policy, samples
        self._opened: set[bool] = set()

    def wants(self, stage: Any) -> bool:
        if self._policy != Priming.AUTO:
            return self._policy == Priming.ALWAYS
        return warmth_of(stage.submod).compiled or torch.device(stage.device).type != "cpu"

    def describe(self, schedule: Any, stage: Any, step: StageStep) -> None:
        """Fills in what the machine needs to choose the stages."""
        step.slow_at_first, step.compiled = self.wants(stage), warmth_of(stage.submod).compiled
        if schedule._has_backward not in self._opened:
            step.stock_probes = self._stock_probes(stage, schedule._has_backward)
            step.has_sample = self._sample(stage) is not None and not self._opened

    def prime(
        self,
        schedule: Any,
        action: Prime,
        given: dict[int, list[Arguments]],
        arguments: dict[str, Any],
    ) -> None:
        def run_of(stage: Any, rehearsal: Rehearsal) -> Run | None:
            if parallel.holds_unreduced_gradients(modules_of(stage.submod)):
                return None
            sample = (
                None if rehearsal.alone else self._checked_sample(stage, rehearsal.received.kinds)
            )
            dynamic.cue(
                action.cues[rehearsal.stage].dynamic[rehearsal.microbatch],
                warmth_of(stage.submod).note,
            )
            try:
                own = given[rehearsal.stage][rehearsal.microbatch]
                return self._make_run(schedule, stage, rehearsal, sample, own, arguments)
            except Exception as error:
                _warn(stage, error)
                return None

        with Patches() as patches:
            dynamic = DynamicSizes(patches)
            for stage in stages_of(schedule):
                modules = modules_of(stage.submod)
                own = [each for each in action.rehearsals if each.stage == stage.stage_index]
                if action.opening:
                    # Ranks that share a stage all prime it or none, so their collectives match.
                    run = run_of(stage, own.pop(0)) if own and not own[0].alone else None
                    peers = parallel.peer_groups(modules, schedule._has_backward)
                    if _unanimous(peers, run is not None) and run is not None:
                        self._rehearse(schedule, run, peers)
                for rehearsal in own:
                    sharded = any(kind.sharding for kind in rehearsal.received.kinds)
                    if sharded or not parallel.can_run_alone(modules):
                        break
                    with parallel.without_peers(modules):
                        if (run := run_of(stage, rehearsal)) is not None:
                            self._rehearse(schedule, run, [])
        if action.opening:
            self._opened.add(schedule._has_backward)

    def _rehearse(self, schedule: Any, run: Run, peers: list[dist.ProcessGroup]) -> None:
        parameters = parallel.trained_parameters(modules_of(run.stage.submod))
        with parallel.gradients_set_aside(parameters), self._adapter.probing(schedule, [run.stage]):
            _run(run, peers)

    def _stock_probes(self, stage: Any, training: bool) -> bool:
        first = not self._opened or self._adapter.probes_again()
        return first and not self._adapter.declares(stage, training)

    def _make_run(
        self,
        schedule: Any,
        stage: Any,
        rehearsal: Rehearsal,
        sample: list[torch.Tensor] | None,
        given: Arguments,
        arguments: dict[str, Any],
    ) -> Run:
        received, microbatch = rehearsal.received, rehearsal.microbatch
        if sample is None:
            tensors = invent(Layouts(stage, {}), received.kinds, rehearsal.values)
        else:
            dense = torch.contiguous_format
            tensors = [t.detach().to(stage.device, copy=True, memory_format=dense) for t in sample]
        for tensor, kind in zip(tensors, received.kinds, strict=True):
            tensor.requires_grad_(kind.gradient)
        probed = not rehearsal.alone and self._stock_probes(stage, schedule._has_backward)
        # Nothing has shown that the loss changes no state, so it runs only where it may.
        forced = self._policy == Priming.ALWAYS and not rehearsal.alone
        permitted = (probed and schedule._has_backward) or forced
        loss = loss_of(schedule, arguments, microbatch) if stage.is_last and permitted else None
        state = loss and (loss.args, getattr(schedule._loss_fn, "__self__", None))
        return Run(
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
        # A later step may have other shapes, and by then valid integers are known.
        if (sample := self._sample(stage)) is None or self._opened:
            return None
        tensors = list(arguments_of(sample))
        if not all(isinstance(item, torch.Tensor) for item in tensors):
            raise Error(f"preshape: prime_inputs for stage {stage.stage_index} must be tensors")
        found, expected = _text(map(type_of, tensors)), _text(kinds)
        if found != expected:
            raise Error(
                f"preshape: stage {stage.stage_index} receives {expected}, "
                f"but prime_inputs has {found}"
            )
        return tensors


def _text(kinds: Iterator[TensorType]) -> str:
    return ", ".join(
        f"{kind.to_json()['dtype']} {list(kind.shape)}{kind.sharding or ''}" for kind in kinds
    )


def loss_of(schedule: Any, arguments: dict[str, Any], microbatch: int) -> partial[Any] | None:
    """The microbatch's loss as a function of the last stage's output."""
    if schedule._loss_fn is None or not arguments.get("target_mbs"):
        return None
    own = each[microbatch] if (each := getattr(schedule, "_loss_kwarg_mbs", None)) else {}
    options = {**(arguments.get("loss_kwargs") or {}), **own}
    return partial(_loss, schedule._loss_fn, arguments["target_mbs"][microbatch], options)


def _loss(function: Any, target: Any, options: dict[str, Any], output: Any) -> torch.Tensor:
    return function(output, target, **options)


def actions_of(schedule: Any) -> list[Any]:
    """Those of all ranks, where the schedule lists them."""
    order = getattr(schedule, "pipeline_order_with_comms", None) or schedule.pipeline_order or {}
    actions = [action for actions in order.values() for action in actions if action is not None]
    return [part for action in actions for part in action.sub_actions or (action,)]


def _splits_backward(schedule: Any) -> bool:
    return any(action.computation_type.name == "BACKWARD_INPUT" for action in actions_of(schedule))


def _unanimous(peers: list[dist.ProcessGroup], answer: bool) -> bool:
    for group in peers:
        answer = all(Links.of(group).exchange(answer))
    return answer


def _warn(stage: Any, error: Exception) -> None:
    cause = str(error).removeprefix("preshape: ").strip().partition("\n")[0]
    call("warn", f"stage {stage.stage_index} could not be primed: {type(error).__name__}: {cause}")


def _run(rehearsal: Run, peers: list[dist.ProcessGroup]) -> None:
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
