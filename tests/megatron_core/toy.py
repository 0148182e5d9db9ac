"""Tiny stages for Megatron's real schedules, on any back end. The benchmark uses them too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 4
OVERLAP = {"overlap_p2p_comm": True, "batch_p2p_comm": False}
# For each schedule, the stages on a rank and the fields of Megatron's config.
SCHEDULES: dict[str, tuple[int, dict[str, Any]]] = {
    "1F1B": (1, {}),
    "1F1B, unbatched": (1, {"batch_p2p_comm": False}),
    "interleaved": (2, {}),
    "interleaved, unbatched": (2, {"batch_p2p_comm": False}),
    "interleaved with overlap": (2, OVERLAP),
    "interleaved with overlap throughout": (2, OVERLAP | {"overlap_p2p_comm_warmup_flush": True}),
}
# Takes a stage's index and its result, and returns what the stage is to send.
Change = Callable[[int, torch.Tensor], torch.Tensor]


class Stage(nn.Module):
    """It has the parts of GPTModel that the schedules and preshape use."""

    def __init__(self, index: int, config: Any, change: Change) -> None:
        super().__init__()
        torch.manual_seed(index)
        self.index, self.config, self.change, self.model_type = index, config, change, None
        self.decoder = nn.Linear(WIDTH, WIDTH)
        self.decoder.layers = []
        self.received: torch.Tensor | None = None

    def set_input_tensor(self, tensors: list[torch.Tensor | None]) -> None:
        self.received = tensors[0]

    def forward(self, batch: torch.Tensor | None) -> torch.Tensor:
        x = batch if self.received is None else self.received
        return self.change(self.index, self.decoder(x).tanh())


def forward_step(iterator: Iterator[torch.Tensor] | None, model: Stage) -> Any:
    return model(iterator and next(iterator)), lambda y: (y.square().sum(), y.detach())


class Toy:
    """One rank's part of a pipeline over all ranks, on process groups of its own."""

    def __init__(
        self, schedule: str, change: Change = lambda _, x: x, device: str = "cpu", **fields: Any
    ) -> None:
        from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
        from megatron.core.process_groups_config import ProcessGroupCollection
        from megatron.core.transformer import TransformerConfig

        (chunks, own), size = SCHEDULES[schedule], dist.get_world_size()
        self.chunks, self.change, self.device = chunks, change, device
        self.config = TransformerConfig(
            num_layers=size * chunks,
            hidden_size=WIDTH,
            num_attention_heads=1,
            pipeline_model_parallel_size=size,
            virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
            pipeline_dtype=torch.float32,
            moe_token_dispatcher_type="alltoall",
            **{"variable_seq_lengths": True} | own | fields,
        )
        indices = range(dist.get_rank(), size * chunks, size)
        self.stages = [Stage(index, self.config, change).to(device) for index in indices]
        self.groups = groups = ProcessGroupCollection()
        groups.pp, (alone, _) = dist.new_group(timeout=timedelta(seconds=60)), dist.new_subgroups(1)
        groups.tp = groups.cp = groups.dp_cp = alone
        groups.embd = groups.pos_embd = None
        self.communicator = P2PCommunicator(groups.pp, self.config)

    def step(self, batches: list[torch.Tensor], training: bool = True, **arguments: Any) -> Any:
        """Returns the last stage's outputs, on its rank."""
        from megatron.core.pipeline_parallel import get_forward_backward_func

        data = [
            iter([b.to(self.device) for b in batches]) if s.index == 0 else None
            for s in self.stages
        ]
        defaults = {
            "forward_step_func": forward_step,
            "data_iterator": data,
            "model": self.stages,
            "num_microbatches": len(batches),
            "seq_length": len(batches[0]),
            "micro_batch_size": 1,
            "forward_only": not training,
            "p2p_communicator": self.communicator,
            "pg_collection": self.groups,
        }
        with torch.set_grad_enabled(training):
            schedule = get_forward_backward_func(2, self.chunks if self.chunks > 1 else None)
            return schedule(**defaults | arguments)

    def checked_step(self, lengths: list[int], training: bool = True, **arguments: Any) -> None:
        """Compares the outputs and the gradients with those of one process."""
        count = dist.get_world_size() * self.chunks
        whole = [Stage(index, None, self.change) for index in range(count)]
        batches, expected = [torch.randn(length, 1, WIDTH) for length in lengths], []
        for x in batches:
            for stage in whole:
                x = stage(x)
            expected.append(x.detach())
            (x.square().sum() / len(batches)).backward()
        outputs = self.step(batches, training, **arguments)
        if self.stages[-1].index == count - 1:
            torch.testing.assert_close([each.cpu() for each in outputs], expected)
        for stage in self.stages if training else ():
            found, wanted = stage.decoder.weight.grad, whole[stage.index].decoder.weight.grad
            torch.testing.assert_close(found.cpu(), wanted)
            stage.zero_grad()
