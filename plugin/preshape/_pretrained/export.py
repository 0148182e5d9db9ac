"""Exports a model on the meta device, or finds that export in the cache, and plans its stages."""

from __future__ import annotations

import gc
import hashlib
import json
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from .._live.describe import Describer
from .._live.key import StageKey
from .._native import Error, call
from .._patches import Patches
from .._plan import Plan, program_json
from . import job
from .skeleton import Skeleton, tensors_of


@dataclass
class Export:
    # The graph, as torch.export.save writes it.
    program: str
    # The values of the literal tensors that the forward makes, as nested lists.
    literals: dict[str, Any]
    plan: Plan


def planned_export(
    skeleton: Skeleton, inputs: dict[str, Any], stages: int | Sequence[str], device_type: str
) -> Export:
    """An export in the cache serves any example whose sizes meet its conditions."""
    label, key = type(skeleton.model).__name__, _key(skeleton, inputs, device_type)
    request = {"stages": stages} if isinstance(stages, int) else {"split": list(stages)}

    def planned(text: str) -> Export:
        literals, _, program = text.partition("\n")
        plan = Plan(call("plan_program", program, json.dumps(request)))
        return Export(program, json.loads(literals), plan)

    if text := call("export_find", label, key):
        found = planned(text)
        with suppress(Error):
            found.plan.boundaries(
                *(each.shape for each in inputs.values() if torch.is_tensor(each))
            )
            return found
    job.say(f"exporting {skeleton.source.name}; the next launch will find it in the cache")
    program = _export(skeleton, inputs, device_type)
    literals = {
        name: value.tolist()
        for name, value in program.constants.items()
        if torch.is_tensor(value) and not value.is_meta
    }
    text = f"{json.dumps(literals)}\n{program_json(program)}"
    # The traced graph is full of cycles, and its memory can hold weights instead.
    del program
    gc.collect()
    call("export_store", label, key, text)
    return planned(text)


def _key(skeleton: Skeleton, inputs: dict[str, Any], device_type: str) -> str:
    model = skeleton.model
    tensors = tensors_of(model)
    first_names: dict[torch.Tensor, str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault(tensor, name)
    attention = Describer()
    for config in _configs(model):
        for table in (transformers.AttentionInterface(), transformers.AttentionMaskInterface()):
            attention.value(table.get(config._attn_implementation))
    attention.finish()
    parts = {
        "exporter": hashlib.sha256(Path(__file__).read_bytes()).hexdigest(),
        "config": model.config.to_dict() | {"_name_or_path": None},
        "attention": attention.code,
        "ties": [first_names[each] for each in tensors.values()],
        "inputs": [
            [name, [each.dtype, each.dim()] if torch.is_tensor(each) else each]
            for name, each in inputs.items()
        ],
    }
    texts = {name: json.dumps(part, default=str) for name, part in parts.items()}
    # The modules' attributes and weights, and all the code that their forwards can reach.
    live = StageKey(0, 1, torch.device(device_type)).take(model, training=True)
    return json.dumps(live["parts"] | texts)


def _configs(model: Any) -> list[Any]:
    held = (vars(module).get("config") for module in model.modules())
    return list({id(c): c for c in held if isinstance(c, transformers.PreTrainedConfig)}.values())


class _MetaStandsFor(TorchFunctionMode):
    """Mends two calls whose trace on the meta device would not run on the real one."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A literal would lose its values.
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            if args and not torch.is_tensor(args[0]):
                return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        # A mixture of experts counts tokens in integers, which the CPU's kernel does not take.
        elif func is torch.histc and self._device_type == "cpu" and not args[0].is_floating_point():
            return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)


def _keep_autocast_regions(model: Any, real: str, patches: Patches) -> None:
    """For the meta device PyTorch refuses such a region, and transformers leaves it out."""
    begin = torch.autocast.__init__

    def redirected(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        begin(self, real if device_type == "meta" else device_type, *args, **kwargs)

    patches.set(torch.autocast, "__init__", redirected)
    for name in {type(module).__module__ for module in model.modules()}:
        if "maybe_autocast" in getattr(sys.modules.get(name), "__dict__", ()):
            patches.set(sys.modules[name], "maybe_autocast", torch.autocast)


class _Never(float):
    """A LayerDrop rate of 0. Models compare it with a random tensor, which would stop an export."""

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return False if func.__name__ in ("lt", "__lt__") else NotImplemented


def _export(skeleton: Skeleton, inputs: dict[str, Any], device_type: str) -> Any:
    model = skeleton.model
    forward = model.forward

    @wraps(forward)
    def tensors_only(*args: Any, **kwargs: Any) -> Any:
        with _MetaStandsFor(device_type):
            output = forward(*args, **kwargs)
        if not isinstance(output, transformers.utils.ModelOutput):
            return output
        # An encoder's states come with the logits even when nobody has asked for them.
        names = [name for name in output if name != "encoder_last_hidden_state"]
        values = [output[name] for name in sorted(names, key=lambda name: name != "logits")]
        # A schedule joins the microbatches' outputs, which it cannot do for a scalar loss.
        return tuple(v[None] if torch.is_tensor(v) and v.dim() == 0 else v for v in values)

    sizes = {
        name: [torch.export.Dim.AUTO] * value.dim() if torch.is_tensor(value) else None
        for name, value in inputs.items()
    }
    with Patches() as patches, torch.enable_grad():
        patches.set(model, "forward", tensors_only)
        _keep_autocast_regions(model, device_type, patches)
        for config in _configs(model):
            if getattr(config, "use_cache", False):
                patches.set(config, "use_cache", False)
        for module in model.modules():
            if vars(module).get("layerdrop") == 0:
                patches.set(module, "layerdrop", _Never())
        try:
            program = torch.export.export(model, (), inputs, dynamic_shapes=sizes, strict=False)
        except Exception as error:
            raise Error(
                f"preshape: torch.export cannot export {skeleton.source.name}{_line_of(error)} "
                f"({job.summary(error)}). Split the model by hand, which needs no export"
            ) from error
    # LayerDrop's unused draws would make eval() warn of noise.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.rand.default):
        if not node.users:
            program.graph.erase_node(node)
    # Tracebacks are much of the graph's text, and a message names only the model's innermost line.
    for node in program.graph.nodes:
        frames = re.split(r'(?=File ")', node.meta.get("stack_trace") or "")
        if own := [frame for frame in frames[1:] if "/torch/" not in frame]:
            node.meta["stack_trace"] = own[-1].partition("\n")[0]
        node.meta.pop("torch_fn", None)
    return program


def _line_of(error: Exception) -> str:
    """The innermost line of the traceback that is the model's."""
    others = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(tuple(f"{each}/" for each in others)):
            return f" at {Path(frame.filename).name}:{frame.lineno}"
    return ""
