"""A stage's weights: from its program, from its archive, or from a checkpoint."""

from __future__ import annotations

import difflib
import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._native import Error, call
from .._plan import Path


def from_program(program: Any, listed: list[dict[str, Any]]) -> list[torch.Tensor]:
    known = {**program.constants, **program.state_dict}
    return [known[weight["traced_name"]] for weight in listed]


def from_archive(path: str, listed: list[dict[str, Any]]) -> list[torch.Tensor]:
    members: dict[str, torch.Tensor] = {}
    made: dict[str, torch.Tensor] = {}

    def read(weight: dict[str, Any]) -> torch.Tensor:
        stored = weight.get("stored", weight)
        dtype, name = getattr(torch, stored["dtype"]), stored.get("member")
        if not name:
            device = "cpu" if 0 in stored["shape"] and not weight["meta"] else "meta"
            return torch.empty(stored["shape"], dtype=dtype, device=device)
        if stored["pickled"]:
            raise Error(
                f"preshape: {weight['name']} is a pickled tensor subclass in {path}; pass "
                "stage_module what torch.export.load returns"
            )
        if name not in members:
            size = call("archive_member", path, name, _host_bytes(0))
            members[name] = _host_bytes(size)
            call("archive_member", path, name, members[name])
        try:
            view = members[name].view(dtype)
            view = view.as_strided(stored["shape"], stored["strides"], stored["offset"])
        except RuntimeError as error:
            raise Error(f"preshape: cannot load {weight['name']} from {path}: {error}") from None
        # A slice of a larger storage must not keep the rest alive.
        return view.clone() if view.nbytes < members[name].nbytes else view.detach()

    def tensor_of(weight: dict[str, Any]) -> torch.Tensor:
        stored = weight.get("stored", {})
        key = str((stored, weight["parameter"]) if stored.get("member") else weight["name"])
        if key not in made:
            tensor = read(weight)
            trained = weight["requires_grad"]
            made[key] = nn.Parameter(tensor, trained) if weight["parameter"] else tensor
        return made[key]

    return [tensor_of(weight) for weight in listed]


def _host_bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def load_weights(
    stage: nn.Module, folder: Path, rename: Callable[[str], str] = lambda name: name
) -> None:
    """Fills a stage from a folder of safetensors files, or from a distributed checkpoint.

    It reads only the stage's weights, and of a sharded one only this rank's part. Call it after
    `fully_shard` and `to_empty`. `rename` turns a name in the model into that in the checkpoint.
    """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    if any(parameter.is_meta for parameter in stage.parameters()):
        raise Error(
            "preshape: the stage is on the meta device; call its to_empty(device=...) first"
        )
    place = pathlib.Path(folder).expanduser()
    if (place / ".metadata").exists():
        reader = dcp.FileSystemReader(place)
    elif place.is_dir() and any(place.glob("*.safetensors")):
        reader = dcp.HuggingFaceStorageReader(str(place))
    else:
        raise Error(f"preshape: {place} is no folder of .safetensors files, and no checkpoint")
    aliases: dict[str, list[str]] = {}
    for module in stage.modules():
        aliases |= vars(module).get("_preshape_aliases", {})
    state = get_model_state_dict(stage)
    try:
        held = reader.read_metadata().state_dict_metadata
    except Exception as error:
        raise Error(f"preshape: cannot read {place}: {error}") from error

    # Tied weights of one stage have one key, and each is read in a round of its own.
    rounds: list[dict[str, torch.Tensor]] = [{}]
    for name, tensor in state.items():
        keys = [rename(each) for each in (name, *aliases.get(name, ()))]
        if (key := next((key for key in keys if key in held), None)) is None:
            raise Error(f"preshape: {place} has no {keys[0]}{_suggestion(keys[0], list(held))}")
        if (shape := list(getattr(held[key], "size", ()))) != list(tensor.shape):
            raise Error(f"preshape: {key} is {shape} in {place}, but {list(tensor.shape)} here")
        if key in rounds[-1]:
            rounds.append({})
        rounds[-1][key] = tensor
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        for wanted in rounds:
            try:
                dcp.load(wanted, storage_reader=reader, no_dist=True)
            except dcp.CheckpointException as failure:
                (cause, _), *_ = failure.failures.values()
                raise Error(f"preshape: cannot read {place}: {cause}") from cause


def _suggestion(key: str, keys: list[str]) -> str:
    alike = [
        other for other in keys if f".{key}".endswith(f".{other}") or other.endswith(f".{key}")
    ]
    near = alike or difflib.get_close_matches(key, keys, 1)
    return f"; if it is {near[0]} there, pass `rename`" if near else ""
