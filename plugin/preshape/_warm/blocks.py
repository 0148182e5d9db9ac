"""A stage's repeated blocks, and the moments at which a forward or a backward passes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._patches import Patches
from .meter import bytes_on

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_LAYERS = (nn.Embedding, nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity)


class Blocks:
    """The blocks are the children of the numbered container that has the most parameters.

    A stage with n blocks has the parts 0 to n + 1: what runs before the blocks, each block, and
    what runs after them.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        found = {name: _numbered(module) for name, module in root.named_modules()}
        self._container = max(found, key=lambda name: _size(found[name].values()))
        self._blocks = found[self._container] if _size(found[self._container].values()) else {}
        self.last_part = len(self._blocks) + 1
        # Why the blocks cannot be measured one by one.
        self.obstacle = ""
        names = self._container.split(".") if self._container else []
        around = [root.get_submodule(".".join(names[:n])) for n in range(len(names) + 1)]
        if self._blocks and any(map(_is_compiled, around)):
            self.obstacle = "its blocks are compiled together"

    def watch(self, patches: Patches, enter: Callable[[int, bool], None]) -> None:
        """Calls `enter(part, is_gradient)` as a part is called, and as its gradient arrives."""

        def call(part: int, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            enter(part, False)
            _on_gradient((args, kwargs), partial(enter, part - 1, True))
            result = run(*args, **kwargs)
            _on_gradient(result, partial(enter, part, True))
            if part + 1 == self.last_part:
                enter(self.last_part, False)
            return result

        # Dynamo would trace a module's hooks, and so compile again. This runs outside its frame.
        for part, block in enumerate(() if self.obstacle else self._blocks.values(), 1):
            run = block._compiled_call_impl or block._call_impl
            patches.update(block, {"_compiled_call_impl": partial(call, part, run)})

    def describe(self, device: torch.device) -> dict[str, Any]:
        def weights(module: nn.Module) -> dict[str, int]:
            trained = [each for each in module.parameters() if each.requires_grad]
            held = [*module.parameters(), *module.buffers()]
            return {"bytes": bytes_on(device, held), "trained": bytes_on(device, trained)}

        inside = {id(each) for block in self._blocks.values() for each in block.modules()}
        return {
            "weights": weights(self._root),
            "container": _plain(self._container),
            "block_numbers": list(map(int, self._blocks)),
            "block_weights": list(map(weights, self._blocks.values())),
            "block_obstacle": self.obstacle,
            "modules": [
                {"name": _plain(name), "has_parameters": _size([module]) > 0}
                for name, module in self._root.named_modules()
                if id(module) not in inside and not isinstance(module, nn.Identity)
            ],
        }


def _numbered(module: nn.Module) -> dict[str, nn.Module]:
    children = {name: each for name, each in module._modules.items() if each is not None}
    if not all(name.isdecimal() for name in children):
        return {}
    # A Sequential may hold the embedding and the head beside the blocks.
    return {name: each for name, each in children.items() if type(each) not in _LAYERS}


def _size(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _is_compiled(module: nn.Module) -> bool:
    forward = module._compiled_call_impl or module.forward
    return hasattr(forward, "_torchdynamo_orig_callable") or "_orig_mod" in module._modules


def _plain(name: str) -> str:
    text = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    return text.encode(errors="replace").decode()


def _on_gradient(value: Any, action: Callable[[], None]) -> None:
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
            leaf.register_hook(lambda _: action())
            return
