"""One call from a transformers model's name to this rank's loaded stages."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from .._exported.names import listed
from .._exported.optional import OLDEST_TRANSFORMERS, has_transformers
from .._live.parallel import as_sharded
from .._native import Error, call
from .._plan import Path, Plan
from . import job
from .placement import Placement, Wrap

# The modules that need transformers are imported only when it is used, since it is optional.
if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from .._pipelining.topology import PipelineStage
    from .skeleton import Skeleton
    from .stages import LocalStage


class PipelinedModel:
    """This rank's part of a model. Get one from `preshape.from_pretrained`."""

    __module__ = "preshape"

    def __init__(self, skeleton: Skeleton, plan: Plan, parts: list[LocalStage]) -> None:
        self._skeleton, self._parts = skeleton, parts
        self.stages: list[PipelineStage] = [part.stage for part in parts]
        self.plan = plan
        self.config = skeleton.model.config

    def parameters(self) -> Iterator[nn.Parameter]:
        """Those of this rank's stages, for an optimizer."""
        # After an evaluation, FSDP leaves gathered copies in the place of some shards.
        with as_sharded([module for stage in self.stages for module in stage.submod.modules()]):
            return iter([each for stage in self.stages for each in stage.submod.parameters()])

    def save_pretrained(self, folder: Path) -> None:
        """Writes a folder for transformers' `from_pretrained`, or for PEFT's if there are adapters.

        Call it on every rank, with a folder that all can reach. A model that the folder holds stays
        whole until the new one is, and its other files are kept.
        """
        from .saving import save

        pairs = job.on_every_rank(lambda: [pair for part in self._parts for pair in part.current()])
        if added := [name for part in self._parts for name in part.added()]:
            call("warn", f"{listed(added)} is no part of the transformers model, and is not saved")
        save(self._skeleton, dict(reversed(pairs)), folder)


def from_pretrained(
    name: Path,
    stages: int | Sequence[str],
    mesh: DeviceMesh,
    *,
    inputs: Mapping[str, Any] | None = None,
    model_class: type | None = None,
    peft_config: Any = None,
    wrap_block: Wrap | None = None,
    wrap_stage: Wrap | None = None,
    layout: str = "loop",
    **options: Any,
) -> PipelinedModel:
    """This rank's stages of a transformers model, loaded for training. Call it on every rank.

    `name` is a model on the Hugging Face Hub, or a folder. `stages` is a number of balanced stages,
    or the modules that begin stages 1, 2, .... The pipeline runs along the dimension of `mesh` that
    is named "pp", or else its first, and each stage is sharded over the others.

    `inputs` is an example of the forward's keywords, whose sizes may change later. `wrap_block` is
    called with each block and then `wrap_stage` with each stage, before they have memory. `layout`
    is "v" for the V schedules. `options` are those of transformers, such as `dtype`, `revision` or
    a field of the config.
    """
    if not has_transformers():
        raise Error(f"preshape: from_pretrained needs transformers {OLDEST_TRANSFORMERS} or later")
    from . import source
    from .adapters import add_adapters
    from .export import planned_export
    from .inputs import example_inputs
    from .skeleton import Skeleton
    from .stages import build_stage

    if not dist.is_initialized():
        raise Error("preshape: from_pretrained needs a process group; start the job with torchrun")
    if isinstance(stages, str):
        stages = stages.split(",")
    if len(requests := set(job.gathered(f"{stages!r} in layout {layout!r}"))) > 1:
        raise Error(f"preshape: the ranks ask for different stages: {listed(sorted(requests))}")
    if not isinstance(stages, int | Sequence):
        raise Error(f"preshape: stages must be a number or a list of modules, but is {stages!r}")
    count = stages if isinstance(stages, int) else len(stages) + 1
    placement = job.on_every_rank(lambda: Placement(mesh, count, layout))
    random_state = job.on_leader(torch.get_rng_state)

    def prepare() -> Skeleton:
        where = {key: options.pop(key) for key in source.OPTIONS if key in options}
        ignore = options.pop("ignore_mismatched_sizes", False)
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.set_rng_state(random_state)
            skeleton = Skeleton(
                source.Source(os.fspath(name), **where), model_class, ignore, options
            )
            if peft_config is not None:
                add_adapters(skeleton, peft_config)
        skeleton.set_new_values_aside()
        return skeleton

    skeleton = job.on_every_rank(prepare)
    export = job.on_leader(
        lambda: planned_export(
            skeleton, example_inputs(skeleton.model, inputs), stages, mesh.device_type
        )
    )

    def load() -> list[LocalStage]:
        parts = [
            build_stage(skeleton, export, index, placement, wrap_block, wrap_stage)
            for index in placement.indices
        ]
        export.program = ""
        for part in parts:
            part.load(skeleton, placement.device)
        return parts

    return PipelinedModel(skeleton, export.plan, job.on_every_rank(load))
