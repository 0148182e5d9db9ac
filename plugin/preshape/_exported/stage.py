"""One stage of an exported program as a trainable module. C++ decides what it holds and runs."""

from __future__ import annotations

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from .._native import Error, call
from .._plan import Path, Plan, program_json
from . import unfilled, weights
from .parts import Numbered, Part, evaluate, part_class


def stage_module(program: torch.export.ExportedProgram | Path, plan: Plan, index: int) -> nn.Module:
    """Stage `index` of a program, or of the .pt2 archive at a path, with the model's module tree.

    Its weights keep their names. They are a program's own tensors, or read from an archive.
    Stage 0 takes the model's inputs, and a later stage the tensors of the boundary before it. The
    last stage returns the model's output, and any other a tuple of its boundary's tensors.
    """
    if not isinstance(plan, Plan):
        raise Error(f"preshape: expected a preshape.Plan, but got a {type(plan).__name__}")
    if isinstance(program, str | os.PathLike):
        path = os.fspath(program)
        listing = json.loads(call("archive_stage", path, plan.to_json(), index))
        tensors = weights.from_archive(path, listing["weights"])
        nesting = _read_nesting(listing["nesting"]) if listing["nesting"] else None
    else:
        listing = json.loads(call("program_stage", program_json(program), plan.to_json(), index))
        tensors = weights.from_program(program, listing["weights"])
        nesting = program.module_call_graph[0].signature.out_spec if listing["nesting"] else None
    return assemble(listing, tensors, nesting, index, plan.num_stages)


def assemble(
    listing: dict[str, Any], tensors: list[torch.Tensor], nesting: Any, index: int, count: int
) -> StageModule:
    """Stage `index` of `count`, from what C++ lists for it and a tensor for each listed weight."""
    for name in listing["operators"]:
        try:
            evaluate(name)
        except AttributeError:
            raise Error(f"preshape: the stage calls {name}; import what defines it") from None
    stage = _module_tree(listing["modules"], listing["weights"], tensors)
    stage._describe(listing, nesting, first=index == 0, last=index == count - 1)
    if stage._preshape_tied:
        from .._pipelining.ties.tied import install

        install()
    return stage


def _read_nesting(text: str) -> Any:
    try:
        return pytree.treespec_loads(text)
    except (NotImplementedError, ImportError, KeyError) as error:
        raise Error(f"preshape: import the class of the model's output first: {error}") from None


def _module_tree(called: list[Any], listed: list[Any], tensors: list[torch.Tensor]) -> Any:
    recipes = {each["path"]: each for each in called}
    with_buffers = {each["name"].rpartition(".")[0] for each in listed if not each["parameter"]}
    children: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for path in [each["name"].rpartition(".")[0] for each in listed] + list(recipes):
        names = path.split(".") if path else []
        for depth, name in enumerate(names):
            children[".".join(names[:depth])][name] = None

    def build(path: str, training: bool) -> nn.Module:
        recipe, names = recipes.get(path, {}), list(children[path])
        numbered = bool(names) and all(map(str.isdecimal, names))
        if recipe.get("constructor") and path not in with_buffers:
            module = evaluate(recipe["constructor"])
        elif path:
            name = recipe.get("name") or ("ModuleList" if numbered else "Module")
            module = part_class(Numbered if numbered else Part, name, recipe.get("source", ""))()
        else:
            module = part_class(StageModule, "StageModule", recipe["source"])()
        module.training = recipe.get("training", training)
        for name in sorted(names, key=int) if numbered else names:
            module._modules[name] = build(f"{path}.{name}".lstrip("."), module.training)
        return module

    stage = build("", True)
    for weight, tensor in zip(listed, tensors, strict=True):
        path, _, name = weight["name"].rpartition(".")
        owner = stage.get_submodule(path)
        if weight["parameter"]:
            owner._parameters[name] = tensor
            continue
        owner.register_buffer(name, tensor, persistent=weight["persistent"])
        if tensor.is_meta:
            vars(owner).setdefault(unfilled.PENDING, []).append(name)
    return stage


class StageModule(Part):
    # The stage's code: it takes the device and the tensors, and returns a tuple.
    _run: Callable[..., tuple[Any, ...]]

    def _describe(self, listing: dict[str, Any], nesting: Any, first: bool, last: bool) -> None:
        self._preshape_tied = [tuple(item) for item in listing["tied"]]
        self._preshape_aliases = {each["name"]: each["aliases"] for each in listing["weights"]}
        self._first, self._last, self._nesting = first, last, nesting
        self._argument_names, self._input_count = listing["argument_names"], listing["inputs"]
        self._constants = evaluate(listing["constants"]) if first else []
        self._mode_warnings = listing["losses"]
        self._filled = not any(each.is_meta for each in (*self.parameters(), *self.buffers()))
        names = [each["name"].split(".") for each in listing["weights"]]
        self._first_weight = names[0] if names else []
        # The stage's cache key sees its code through this.
        self._code = [getattr(module, "_digest", "") for module in self.modules()]

    def to_empty(self, *, device: Any, recurse: bool = True) -> Any:
        """It also discards the values of parameters that had some."""
        super().to_empty(device=device, recurse=recurse)
        for parameter in self.parameters(recurse):
            unfilled.mark_parameter(parameter)
        self._filled = False
        return self

    def train(self, mode: bool = True) -> Any:
        if warning := self._mode_warnings[bool(mode)]:
            warnings.warn(f"preshape: {warning}", stacklevel=2)
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._tensors(args, kwargs)
        if not self._filled:
            if complaint := self._complaint():
                raise Error(complaint)
            # A change of this attribute would make the compiler start again.
            if not torch.compiler.is_compiling():
                self._filled = complaint is not None
        outputs = self._run(self._device(inputs), *inputs)
        if self._nesting is not None:
            return pytree.tree_unflatten(outputs, self._nesting)
        return outputs[0] if self._last and len(outputs) == 1 else outputs

    def _complaint(self) -> str | None:
        return unfilled.complaint(self)

    # The compiler calls it once and does not trace it. This is what assume_constant_result sets,
    # which takes seconds to import.
    vars(_complaint)["_dynamo_marked_constant"] = True

    def _device(self, inputs: list[torch.Tensor]) -> torch.device:
        tensor: Any = self
        for name in self._first_weight:
            tensor = getattr(tensor, name)
        for each in [tensor, *inputs] if self._first_weight else inputs:
            if each.device.type != "cpu":
                return each.device
        return torch.device("cpu")

    def _tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors among the arguments. The others are built in, and may be left out.

        A schedule hands the model's keywords to each stage on the rank. Only the first uses them.
        """
        names = self._argument_names[len(args) if self._first else 0 :]
        if unknown := [name for name in kwargs if name not in names]:
            raise Error(f"preshape: the stage was not traced with the argument {unknown[0]}")
        named = [kwargs[name] for name in names if name in kwargs and self._first]
        leaves = pytree.tree_leaves([*args, *named])
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if len(tensors) != self._input_count:
            raise Error(
                f"preshape: the stage takes {self._input_count} tensors, not {len(tensors)}"
            )
        others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
        if others and others != self._constants:
            raise Error(f"preshape: the stage was traced with {self._constants}, but got {others}")
        return tensors
