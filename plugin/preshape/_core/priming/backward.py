"""Compiles the backward pass of compiled code without running it."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import torch


def compiled_functions(roots: Sequence[torch.Tensor]) -> list[Any]:
    """AOTAutograd's functions in the graph behind `roots`, in the order of a backward pass."""
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    compiled = [n for n in nodes if hasattr(getattr(n, "_forward_cls", None), "_backward_impl")]
    compiled.sort(key=lambda node: -node._sequence_nr())
    return list(dict.fromkeys(node._forward_cls for node in compiled))


def compile_backward(functions: list[Any], retain_graph: bool) -> None:
    """AOTAutograd compiles a backward when it is first called, and then runs it. This calls a copy
    of that code whose last line does nothing.

    `force_non_lazy_backward_lowering` would compile it during the forward instead. The next stage
    would then wait for that too, and a later backward could not retain the graph.
    """

    def compile_all(_: torch.Tensor) -> None:
        for function in functions:
            original = function._backward_impl
            scope = original.__globals__ | {"call_func_at_runtime_with_args": lambda *_, **__: None}
            copy = FunctionType(original.__code__, scope, closure=original.__closure__)
            copy(SimpleNamespace(maybe_clear_saved_tensors=lambda: None), [])

    if functions:
        # The compiler asks the running backward pass whether it retains its graph.
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(compile_all)
        leaf.clone().backward(retain_graph=retain_graph)
