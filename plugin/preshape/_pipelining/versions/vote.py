"""PyTorch 2.12 to 2.14: a chained vote, then a probe in both directions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import _utils
from torch.distributed.pipelining import stage as stages_module

from ..._live.key import modules_of
from ..._patches import Patches
from ..._tensors import TensorType
from ..topology import TorchStage
from ..traced import is_traced
from .shape_exchange import ShapeExchangeVersion, types_of


class VoteVersion(ShapeExchangeVersion):
    sends_alone = probes_backward = probes_again = True
    probe_methods = ("_forward_metadata_inference", "_backward_metadata_inference")

    def unprobed_fields(self, stage: TorchStage) -> dict[str, Any]:
        # The backward pass uses `inputs` only to cut its gradients off at that length.
        meta = type(stage._stage_meta)(inputs=range(1 << 30))
        return {"_runtime_validate": False, "_stage_meta": meta}

    def meshes(self, stage: TorchStage, names: tuple[str, ...]) -> Iterator[DeviceMesh | None]:
        known = stage._mesh_cache
        if known._get_mesh_cb is not None:
            yield known._get_mesh_cb(names if all(names) else (), None)
        yield from list(known._cache.values())

    def link_group(
        self, stage: TorchStage, source: int, destination: int
    ) -> dist.ProcessGroup | None:
        name = "_downstream_group" if source < destination else "_upstream_group"
        return getattr(stage, name, stage.group)

    def forward(self, stage: TorchStage, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not getattr(stage, "_forward_contexts", None):
            return module(*args, **kwargs)
        info = stages_module.PipelineStageInfo(
            stage_index=stage.stage_index, microbatch_index=0, is_metadata_inference=True
        )
        return stage._call_with_forward_context(info, module, *args, **kwargs)

    @contextmanager
    def probing(self, stages: list[TorchStage]) -> Iterator[None]:
        with ExitStack() as stack:
            patches = stack.enter_context(Patches())
            stages = [stage for stage in stages if not is_traced(stage)]
            for stage in stages:
                patches.set(stage, "_inference_mode", _utils.InferenceMode.DYNAMIC)
                if hasattr(stage, "_pre_metadata_inference_backup"):
                    stage._pre_metadata_inference_backup()
            for stage in reversed(stages):
                stack.callback(stage._post_metadata_inference_cleanup)
            yield

    def initialize_without_probe(self, stages: list[TorchStage]) -> None:
        # An evaluation leaves FSDP's root unsharded, and the weights may have changed since.
        for module in (each for stage in stages for each in modules_of(stage.submod)):
            if isinstance(module, FSDPModule):
                module.reshard()

    def declares(self, stage: TorchStage, training: bool) -> bool:
        return is_traced(stage) or not _utils.InferenceMode.needs_dynamic(
            stage._user_meta, training
        )

    def differentiable_inputs(
        self, stage: TorchStage, received: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        declared = () if is_traced(stage) else stage._user_meta.inputs or ()
        pairs = zip(received, declared, strict=False)
        return [t for t, meta in pairs if meta.requires_grad and t.is_floating_point()]

    def declared_outputs(self, stage: TorchStage) -> list[TensorType] | None:
        return None if is_traced(stage) else types_of(stage._user_meta.outputs)

    def probed_outputs(self, stage: TorchStage) -> list[TensorType] | None:
        return types_of(stage._stage_meta.outputs)
