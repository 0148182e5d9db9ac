"""PyTorch 2.12 to 2.14: a chained vote, then a probe in both directions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.distributed.pipelining import _utils
from torch.distributed.pipelining import stage as stages_module

from ..._patches import Patches
from ..._tensors import TensorType
from ..traced import is_traced
from .shape_exchange import ShapeExchangeAdapter, types_of


class VoteAdapter(ShapeExchangeAdapter):
    sends_alone = True

    def take_over(self, stage: Any, patches: Patches) -> None:
        patches.set(stage, "_runtime_validate", False)
        # The backward pass only cuts its gradients off at the length of this.
        patches.set(stage, "_stage_meta", type(stage._stage_meta)(inputs=range(1 << 30)))

    def link_group(self, stage: Any, source: int, destination: int) -> Any:
        name = "_downstream_group" if source < destination else "_upstream_group"
        return getattr(stage, name, stage.group)

    def forward(self, stage: Any, module: Any, args: Any, kwargs: Any) -> Any:
        if not getattr(stage, "_forward_contexts", None):
            return module(*args, **kwargs)
        info = stages_module.PipelineStageInfo(
            stage_index=stage.stage_index, microbatch_index=0, is_metadata_inference=True
        )
        return stage._call_with_forward_context(info, module, *args, **kwargs)

    @contextmanager
    def probing(self, schedule: Any, stages: list[Any]) -> Iterator[None]:
        callbacks = getattr(schedule, "_post_metadata_inference_cleanups", {})
        with ExitStack() as stack:
            for callback in reversed(list(callbacks.values())):
                stack.callback(callback)
            patches = stack.enter_context(Patches())
            for stage in (stage for stage in stages if not is_traced(stage)):
                patches.set(stage, "_inference_mode", _utils.InferenceMode.DYNAMIC)
                if hasattr(stage, "_pre_metadata_inference_backup"):
                    stage._pre_metadata_inference_backup()
                stack.callback(stage._post_metadata_inference_cleanup)
            yield

    def declares(self, stage: Any, training: bool) -> bool:
        return is_traced(stage) or not _utils.InferenceMode.needs_dynamic(
            stage._user_meta, training
        )

    def probes_again(self) -> bool:
        return True

    def declared_outputs(self, stage: Any) -> list[TensorType] | None:
        return None if is_traced(stage) else types_of(stage._user_meta.outputs)

    def probed_outputs(self, stage: Any) -> list[TensorType] | None:
        return types_of(stage._stage_meta.outputs)
