"""Presents one of PyTorch's schedules, and one of its steps, as _core/host.py describes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._core.host import Loss, Step
from .._live.arguments import Arguments
from .._native import Error
from .._nesting import arguments_of
from . import topology
from .topology import Schedule, TorchStage
from .versions import Version


class StageView:
    def __init__(self, stage: TorchStage, version: Version) -> None:
        self._stage, self._version = stage, version
        self.index: int = stage.stage_index
        self.module: nn.Module = stage.submod
        self.device: torch.device = torch.device(stage.device)
        # False in an evaluation, and where a plan says which tensors have gradients.
        self.differentiates_inputs = False

    def require_gradients(self, received: Sequence[Any]) -> None:
        """PyTorch may make inputs require a gradient although their sender is frozen. A reentrant
        checkpoint needs that to train its weights. No such gradient is sent back."""
        if not (self.differentiates_inputs and self.index and torch.is_grad_enabled()):
            return
        tensors = [each for each in received if isinstance(each, torch.Tensor)]
        if any(each.requires_grad for each in tensors):
            return
        wanted = self._version.differentiable_inputs(self._stage, tensors)
        if wanted and any(each.requires_grad for each in self.module.parameters()):
            for tensor in wanted:
                tensor.requires_grad_()

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.require_gradients(args)
        return self._version.forward(self._stage, module, args, kwargs)

    def meshes(self, names: tuple[str, ...]) -> Iterable[DeviceMesh | None]:
        return self._version.meshes(self._stage, names)


class ScheduleHost:
    def __init__(self, schedule: Schedule, version: Version) -> None:
        self.schedule, self.version = schedule, version
        self.torch_stages = topology.stages_of(schedule)
        self.stages = [StageView(stage, version) for stage in self.torch_stages]
        self.group = topology.group_of(self.torch_stages[0])
        self.probes_backward, self.sends_alone = version.probes_backward, version.sends_alone

    def stage_ranks(self) -> list[int]:
        return topology.stage_ranks(self.torch_stages[0])

    def make_link_groups(self) -> None:
        self.version.make_link_groups(self.torch_stages)

    def link_group(self, source: int, destination: int) -> dist.ProcessGroup | None:
        stage = next(s for s in self.torch_stages if s.stage_index in (source, destination))
        return self.version.link_group(stage, source, destination)

    def splits_backward(self) -> bool:
        orders = self.version.action_table(self.schedule).values()
        return any(name == "BACKWARD_INPUT" for order in orders for name, _, _ in order)

    def probing(self) -> AbstractContextManager[None]:
        return self.version.probing(self.torch_stages)

    def probe_callbacks(self) -> list[Callable[[], None]]:
        return self.version.probe_callbacks(self.schedule)

    def obstacle(self) -> str:
        """Why preshape cannot move the tensors of one of the stages."""
        return max(map(self.version.obstacle, self.torch_stages))

    def declares(self) -> bool:
        """Whether the trainer has told PyTorch all that a probe of these stages would find."""
        training = self.schedule._has_backward
        return all(self.version.declares(stage, training) for stage in self.torch_stages)

    def step(self, arguments: dict[str, Any]) -> Step:
        """Takes the arguments of `_step_microbatches`, by name."""
        schedule = self.schedule
        args, kwargs = schedule._check_inputs(arguments.get("arg_mbs"), arguments.get("kwarg_mbs"))
        # Every stage gets a microbatch's keywords, and only the first gets its other arguments.
        given: dict[int, list[Arguments]] = {}
        if self.stages[-1].index > 0:
            distinct = {id(item) if item else 0: item for item in kwargs}
            read = {key: Arguments((), item) for key, item in distinct.items()}
            later = [read[id(item) if item else 0] for item in kwargs]
            given = {stage.index: later for stage in self.stages}
        if self.stages[0].index == 0:
            given[0] = [Arguments(*pair) for pair in zip(args, kwargs, strict=True)]

        def loss(microbatch: int) -> Loss | None:
            if schedule._loss_fn is None or not arguments.get("target_mbs"):
                return None
            options = self.version.loss_options(schedule, arguments, microbatch)
            return Loss(schedule._loss_fn, arguments["target_mbs"][microbatch], options)

        return Step(
            schedule._has_backward, given, loss, partial(self.version.hooks, self.torch_stages)
        )

    def samples(self, prime_inputs: Any) -> dict[int, Any]:
        """Takes one sample for all the local stages, or a mapping from their indices."""
        found = {}
        for index in (stage.index for stage in self.stages if stage.index > 0):
            sample = prime_inputs.get(index) if isinstance(prime_inputs, Mapping) else prime_inputs
            if sample is not None:
                found[index] = arguments_of(sample)
                if not all(isinstance(item, torch.Tensor) for item in found[index]):
                    raise Error(f"preshape: prime_inputs for stage {index} must be tensors")
        return found
