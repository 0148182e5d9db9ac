"""Presents one call of a Megatron schedule as _core/late/host.py describes it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import forward_step as _forward_step
from megatron.core.utils import get_model_config
from torch import nn

from .._core.executor import Executor
from .._core.host import Stage
from .._core.late.first_inputs import watching
from .._core.late.host import Attempt
from .._core.recorder import Recorder
from .._live.key import modules_of
from .._patches import Patches
from . import state
from .communicator import Communicator


@dataclass
class Chunk:
    """A stage, which Megatron calls a model chunk."""

    index: int
    module: nn.Module
    device: torch.device

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return module(*args, **kwargs)

    def meshes(self, names: tuple[str, ...]) -> list[Any]:
        return []


class MegatronHost:
    probes_backward = False

    def __init__(
        self, schedule: Callable[..., Any], arguments: dict[str, Any], interleaved: bool
    ) -> None:
        self._schedule, self.arguments, self.interleaved = schedule, arguments, interleaved
        self.training = not arguments.get("forward_only")
        self.microbatches: int = arguments["num_microbatches"]
        model, data = arguments["model"], arguments.get("data_iterator")
        self.models: list[Any] = model if isinstance(model, list) else [model]
        self.config = get_model_config(self.models[0])
        # Any other model is an obstacle, on which the ranks must still be able to agree.
        modules = [each if isinstance(each, nn.Module) else nn.Module() for each in self.models]
        self.iterators: list[Any] = data if isinstance(data, list) else [data]
        self.communicator = arguments.get("p2p_communicator") or P2PCommunicator(
            parallel_state.get_pipeline_model_parallel_group(), self.config
        )
        self.group, config = self.communicator.pp_group, self.communicator.config
        self.exchanges_shapes = config.variable_seq_lengths or config.mtp_standalone
        self.sends_alone = not config.batch_p2p_comm
        device = torch.empty(0, device=torch.cuda.current_device()).device
        rank, size = self.group.rank(), self.group.size()
        self._ranks = list(range(size)) * len(modules)
        self.stages: Sequence[Stage] = [
            Chunk(rank + number * size, module, device) for number, module in enumerate(modules)
        ]

    def stage_ranks(self) -> list[int]:
        return self._ranks

    def only(self, stage: Stage) -> MegatronHost:
        host = copy.copy(self)
        host.stages, host._ranks = [stage], [0] * len(self._ranks)
        host.iterators = [self.iterators[stage.index // self.group.size()]]
        return host

    def make_link_groups(self) -> None:
        pass

    def link_group(self, source: int, destination: int) -> dist.ProcessGroup:
        return self.group

    def splits_backward(self) -> bool:
        return False

    def probing(self) -> AbstractContextManager[None]:
        return state.restoring(self.config, self._modules(), self.training)

    def probe_callbacks(self) -> list[Callable[[], None]]:
        return []

    def run(self, iterators: list[Any]) -> Any:
        arguments = self.arguments
        if any(new is not old for new, old in zip(iterators, self.iterators, strict=True)):
            is_list = isinstance(arguments["data_iterator"], list)
            arguments = arguments | {"data_iterator": iterators if is_list else iterators[0]}
        return self._schedule(**arguments)

    @contextmanager
    def taking_over(
        self, executor: Executor, recorder: Recorder, shadow: Attempt | None
    ) -> Iterator[None]:
        count, stages = self.microbatches, self.stages
        in_a_row = self.config.microbatch_group_size_per_vp_stage if self.interleaved else count
        order = schedules.get_schedule_table(count, len(stages), in_a_row)
        ours = Communicator(self.communicator, order, executor, recorder)
        # The trainer may use its communicator for transfers of its own, so the step gets a copy.
        changed = copy.copy(self.communicator)
        changed._communicate = partial(ours.shadow, shadow) if shadow else ours.communicate
        first = stages[0].module if stages[0].index == 0 else None
        with Patches() as patches, watching(first, ours.first_inputs):
            if self.arguments.get("p2p_communicator") is not None:
                self.arguments = self.arguments | {"p2p_communicator": changed}
            else:
                # The schedule makes its communicator once, before it runs the trainer's code.
                def make(**_: Any) -> P2PCommunicator:
                    patches.undo()
                    return changed

                patches.set(schedules, "P2PCommunicator", make)
            yield
        ours.last_send.wait()

    @contextmanager
    def timing(self, recorder: Recorder) -> Iterator[None]:
        with Patches() as patches:
            for name in ("forward_step", "backward_step"):
                patches.set(schedules, name, recorder.span("compute")(getattr(schedules, name)))
            yield

    def forward(
        self, stage: Stage, received: torch.Tensor | None, iterator: Any, loss: bool
    ) -> Any:
        partly = self.config.num_microbatches_with_partial_activation_checkpoints
        outputs = []

        def step(*args: Any) -> Any:
            output, function = self.arguments["forward_step_func"](*args)
            outputs.append(output)
            # Megatron needs a tensor, and only a loss function would make one of any output.
            return output if loss else torch.empty(0, device=stage.device), function

        result, _ = _forward_step(
            *(step, iterator, stage.module, self.microbatches),
            *(received, [], self.config, self.config.context_parallel_size),
            collect_non_loss_data=self.arguments.get("collect_non_loss_data", False),
            checkpoint_activations_microbatch=None if partly is None else partly <= 0,
            is_last_stage=loss,
        )
        return result if loss else outputs.pop()

    def boundary_settings(self) -> dict[str, Any]:
        sizes = ("hidden_size", "tensor_model_parallel_size", "context_parallel_size")
        names = (*sizes, "sequence_parallel", "pipeline_dtype")
        return {name: getattr(self.config, name, None) for name in names}

    def trunk(self) -> nn.Module | None:
        found = (each._modules.get("decoder") for each in modules_of(self.stages[0].module))
        return next((each for each in found if each is not None), None)

    def replica_groups(self) -> list[dist.ProcessGroup]:
        # A data-parallel replica may evaluate by itself, unless it shares experts with others.
        joint = self.training or getattr(self.config, "num_moe_experts", None)
        if (groups := self.arguments.get("pg_collection")) is None:
            data = parallel_state.get_data_parallel_group(with_context_parallel=True)
            others = data if joint else parallel_state.get_context_parallel_group()
            return [parallel_state.get_tensor_model_parallel_group(), others]
        names = ("tp", "cp", "dp", "dp_cp", "ep") if joint else ("tp", "cp")
        found = (getattr(groups, name, None) for name in names)
        return [group for group in found if group is not None]

    def prime_obstacle(self, now: bool) -> str:
        return state.obstacle(self.config, self._modules(), now, self.training)

    def _modules(self) -> list[nn.Module]:
        return [module for stage in self.stages for module in modules_of(stage.module)]
