"""Stages from torch.distributed.pipelining.pipeline(), whose graph was traced at fixed sizes."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import fx
from torch.distributed.pipelining.stage import _PipelineStage
from torch.utils._pytree import tree_leaves

from .._native import Error, call
from .._patches import Patches
from .topology import TorchStage

_ADVICE = "preshape.plan and preshape.stage_module can cut such a model"


def is_traced(stage: TorchStage) -> bool:
    return isinstance(stage, _PipelineStage)


def _origin(node: fx.Node) -> tuple[fx.Node, int]:
    return node.args if node.target is operator.getitem else (node, 0)


def obstacle(stage: TorchStage) -> str:
    """Each stage must take just what the stage before it returns."""
    calls = [node for node in stage.pipe_info.graph.nodes if node.op == "call_module"]
    reason = ""
    for index, (before, node) in enumerate(itertools.pairwise(calls), 1):
        origins = [_origin(argument) for argument in node.args]
        start = f"stage {index} from pipeline() takes"
        for source, _ in origins:
            if source is not before:
                what = f"the model's input {source.name}"
                what = f"a tensor of stage {calls.index(source)}" if source in calls else what
                return f"{start} {what}, which the stage before it does not pass on ({_ADVICE})"
        returned = sum(user.target is operator.getitem for user in before.users) or 1
        if [position for _, position in origins] != list(range(returned)):
            reason = f"{start} only some outputs of the one before, or reorders them ({_ADVICE})"
    return reason


def watch_sizes(stage: TorchStage, strict: bool, patches: Patches) -> None:
    """Says so if the graph has a size built in that a microbatch no longer has."""
    forward = stage.forward_maybe_with_nosync
    known = vars(stage).setdefault("_preshape_sizes", set())

    def checked(*args: Any, **kwargs: Any) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        shapes = tuple(tensor.shape for tensor in given)
        if shapes not in known and None not in known:
            if found := _built_in(stage, shapes):
                if strict:
                    raise Error(f"preshape: {found} (PRESHAPE_STRICT is set)")
                call("warn", found)
            known.add(None if found else shapes)
        return forward(*args, **kwargs)

    patches.set(stage, "forward_maybe_with_nosync", checked)


def _built_in(stage: TorchStage, shapes: tuple[torch.Size, ...]) -> str:
    graphs = [item.graph for item in stage.submod.modules() if hasattr(item, "graph")]
    values = [node.meta.get("val") for node in graphs[0].nodes if node.op == "placeholder"]
    traced = [value.shape for value in values if isinstance(value, torch.Tensor)]
    pairs = [
        pair for both in zip(traced, shapes, strict=False) for pair in zip(*both, strict=False)
    ]
    changed = {old: new for old, new in pairs if old != new}
    for node in (node for graph in graphs for node in graph.nodes) if changed else ():
        if (schema := getattr(node.target, "_schema", None)) is None:
            continue
        for formal, value in zip(schema.arguments, node.args, strict=False):
            sized = formal.name in ("size", "shape", "end", "length") or "div" in schema.name
            for size in tree_leaves(value) if sized else ():
                if isinstance(size, int | float) and size in changed:
                    return (
                        f"stage {stage.stage_index} is given a size of {changed[size]}, but "
                        f"pipeline() traced it with {size}, which {node.target} has built in; "
                        "export it with dynamic sizes, and use preshape.plan and stage_module"
                    )
    return ""
