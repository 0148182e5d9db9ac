"""A weight's name and memory, as they are under the wrappers that trainers add."""

from __future__ import annotations

from collections.abc import Sequence

import torch

# The attribute of a PipelineStage that lists its ties from `tie_weights`: a module, names in it,
# and the stages that share them. On the module it would change the stage's key in the cache.
BY_HAND = "_preshape_tied_by_hand"
_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")


def plain_name(name: str) -> str:
    """The name without what activation checkpointing and torch.compile have put into it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def reshard(stage: torch.nn.Module) -> None:
    """After an evaluation, FSDP leaves gathered copies in the place of some shards."""
    from torch.distributed.fsdp import FSDPModule

    for module in stage.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
