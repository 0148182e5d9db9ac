"""The cache key of a live stage: named parts that can move its boundary, found without tracing."""

from __future__ import annotations

import hashlib
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from .._native import call
from . import parallel
from .describe import PLAIN, PROVENANCE, Describer, describe_tensor

# torch.compile's wrapper id is an address, and so differs in each run.
_COMPILER = {"_compiled_call_impl", "_torchdynamo_wrapper_id"}
_BOOKKEEPING = frozenset(vars(nn.Module())) | PROVENANCE | _COMPILER
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def modules_of(root: nn.Module) -> list[nn.Module]:
    """Like Module.modules(), but several times faster."""
    found, seen = [root], {id(root)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def _attributes(module: nn.Module) -> list[str]:
    if parallel.is_replicator(module):
        return []
    names = vars(module).keys() - _BOOKKEEPING
    # fully_shard and its kin keep their state under names that differ in each run.
    return sorted(name for name in names if not name.startswith("__composable_api"))


def surroundings(device: torch.device) -> dict[str, Any]:
    kinds = ("cpu",) if device.type in ("cpu", "meta") else ("cpu", device.type)
    return {
        "autocast": tuple(
            [torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) for k in kinds]
        ),
        "gradient mode": torch.is_grad_enabled(),
        "default dtype": torch.get_default_dtype(),
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


class StageKey:
    """Describes a stage in full only when it is in a state not met before, so that a counter on it
    causes no miss."""

    def __init__(self, index: int, count: int, device: torch.device) -> None:
        self._describer = Describer()
        self._place = f"stage {index} of {count}"
        self._device = device
        self._keys: dict[Any, dict[str, Any]] = {}

    def take(self, module: nn.Module, training: bool) -> dict[str, Any]:
        """The "label", a digest of each of the "parts", and any "obstacle" to a trace."""
        modules = modules_of(module)
        context = surroundings(self._device)
        state = (
            training,
            tuple(context.values()),
            tuple([(id(item), item.training) for item in modules]),
            tuple(
                [
                    (p.requires_grad, p.dtype)
                    for item in modules
                    for p in item._parameters.values()
                    if p is not None
                ]
            ),
        )
        if state not in self._keys:
            parts = self._parts(modules) | {name: str(value) for name, value in context.items()}
            parts["mode"] = f"{training}{[item.training for item in modules]}"
            label = f"{self._place} ({type(parallel.unwrap(module)).__name__})"
            self._keys[state] = {
                "label": label,
                "parts": {name: _digest(text) for name, text in parts.items()},
                "obstacle": parallel.obstacle(modules),
            }
        return self._keys[state]

    def _parts(self, modules: list[nn.Module]) -> dict[str, str]:
        describer = self._describer
        parts: defaultdict[str, list[str]] = defaultdict(list)
        numbers = {id(module): number for number, module in enumerate(modules)}
        sharded = parallel.sharded_parameters(modules)
        tree, tensors, trainable = parts["module tree"], parts["parameters"], parts["trainability"]
        # Modules of one class nearly always have the same attributes, which are then sorted once.
        layouts: dict[Any, tuple[str, list[tuple[str, list[str]]]]] = {}
        for number, module in enumerate(modules):
            fields = module.__dict__
            layout = (type(module), *fields)
            if (known := layouts.get(layout)) is None:
                kind = describer.namespace(type(module))
                lines = [(name, parts[f"attribute {kind}.{name}"]) for name in _attributes(module)]
                known = layouts[layout] = kind, lines
            kind, attributes = known
            tree.append(kind)
            for name, child in fields["_modules"].items():
                tree.append(f" {name}={numbers.get(id(child))}")
            for name, parameter in fields["_parameters"].items():
                if parameter is not None:
                    if sharded and (id(module), name) in sharded:
                        parameter = sharded[id(module), name].sharded_param
                    tensors.append(f"{number}{name}{describe_tensor(parameter)}")
                    trainable.append("1" if parameter.requires_grad else "0")
            for name, buffer in fields["_buffers"].items():
                parts["buffers"].append(f"{number}{name}{describer.value(buffer)}")
            for name, values in attributes:
                value = fields[name]
                text = repr(value) if type(value) in PLAIN else describer.value(value)
                # A config that every layer holds is spelt out once.
                repeated = len(text) > 64 and values and values[0].endswith(text)
                values.append(f"{number}" if repeated else f"{number}={text}")
            for name in _HOOKS:
                if fields[name] and not parallel.is_replicator(module):
                    hooks = map(describer.value, fields[name].values())
                    parts["hooks"].append(f"{number}{name}{list(hooks)}")
        describer.finish()
        parts["sharding"] = parallel.describe(modules)
        parts["device"] = [self._device.type]
        parts["version of PyTorch"] = [torch.__version__]
        parts["version of Python"] = [str(sys.version_info[:2])]
        parts["version of preshape"] = [call("version")]
        return {name: "\n".join(texts) for name, texts in (parts | describer.code).items()}
