"""A stage's weights: from its program or from its archive."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .._native import Error, call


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
