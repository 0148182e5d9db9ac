"""Saves stages as a transformers or PEFT folder. Each weight is written by one rank that has it."""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers import core_model_loading as loading

from .._exported.names import listed, local
from .._native import Error, call
from . import drafts, job
from .adapters import adapter_tensors
from .skeleton import Skeleton
from .source import ADAPTER

# A rank gathers one file's tensors at a time: a quarter of its own bytes, within these bounds.
_SMALLEST_FILE, _LARGEST_FILE = 16 << 20, 4 << 30


def save(skeleton: Skeleton, held: dict[torch.Tensor, torch.Tensor], place: Any) -> None:
    """`held` has this rank's present tensor for each of the skeleton's that its stages use."""
    if job.is_alone():
        raise Error(
            "preshape: a rehearsal has only some of the stages, so it cannot save the model"
        )
    folder = job.on_leader(lambda: Path(os.path.expanduser(place)).absolute())
    job.say(f"saving to {folder}")
    weights = _Weights(skeleton, held)
    draft = job.on_leader(_writing(folder)(lambda: drafts.begin(folder)))
    try:
        (_save_model if skeleton.adapted is None else _save_adapters)(weights, draft, folder)
    finally:
        if job.is_leader():
            drafts.discard(folder)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise Error(f"preshape: rank {dist.get_rank()} cannot save to {folder}: {error}") from error


class _Weights:
    """The model's weights, a tied one once, and the rank that writes each."""

    def __init__(self, skeleton: Skeleton, held: dict[torch.Tensor, torch.Tensor]) -> None:
        self.skeleton, model = skeleton, skeleton.model
        state = model.state_dict(keep_vars=True)
        names: dict[torch.Tensor, str] = {}
        for name in sorted(state, key=lambda name: name in model.all_tied_weights_keys):
            names.setdefault(state[name], name)
        self.tensors = {name: tensor for tensor, name in names.items()}
        self.held = {name: held[each] for name, each in self.tensors.items() if each in held}
        self.writers: dict[str, int] = {}
        for rank, theirs in enumerate(job.gathered(list(self.held))):
            self.writers = dict.fromkeys(theirs, rank) | self.writers

    def collect(self, names: list[str]) -> dict[str, torch.Tensor]:
        """Those of the named weights that this rank writes, whole and on the CPU. The ranks that
        share a weight must all ask for it, in the same order."""
        whole = {}
        for name in names:
            if name in self.held:
                value = self.held[name].detach()
                value = value.full_tensor() if isinstance(value, DTensor) else value
                if self.writers[name] == dist.get_rank():
                    whole[name] = value.cpu()
        return whole

    def unused(self, names: list[str]) -> dict[str, torch.Tensor]:
        """Those of the named weights that no stage has, since the forward does not use them."""
        values = {}
        for name in names:
            if name not in self.writers:
                values[name] = torch.empty_like(self.tensors[name], device="cpu")
                self.skeleton.fill(self.tensors[name], values[name])
        return values


def _save_model(weights: _Weights, draft: Path, folder: Path) -> None:
    model, rank = weights.skeleton.model, dist.get_rank()
    shards: dict[str, list[str]] = {}
    sizes: list[int] = []
    # Ranks whose shards differ in size must still gather the same files.
    own = min(job.gathered(sum(local(each).nbytes for each in weights.held.values())))
    files = list(_files(weights, min(max(own // 4, _SMALLEST_FILE), _LARGEST_FILE)))

    def write(whole: dict[str, torch.Tensor]) -> None:
        if not whole:
            return
        if not draft.is_dir():
            raise OSError("it does not share that folder with rank 0")
        stored = loading.revert_weight_conversion(model, whole)
        path = draft / f"{rank}-{len(shards)}"
        save_file({key: each.contiguous() for key, each in stored.items()}, path, {"format": "pt"})
        drafts.flush(path)
        shards[path.name] = list(stored)
        sizes.extend(each.nbytes for each in stored.values())

    @_writing(folder)
    def write_own_files() -> None:
        pending = iter(files)
        try:
            if rank == 0 and len(weights.writers) < len(weights.tensors):
                weights.skeleton.reopen()
            for names in pending:
                write(weights.collect(names) | (weights.unused(names) if rank == 0 else {}))
        finally:
            # After a failure, the ranks that share this one's stages still wait for its parts.
            for names in pending:
                weights.collect(names)

    if job.is_leader() and (folder / ADAPTER).exists():
        call("warn", f"{folder} also holds an adapter, which transformers will apply to the model")
    job.on_every_rank(write_own_files)
    written = job.gathered((shards, sum(sizes)))

    @_writing(folder)
    def publish() -> None:
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        floats = (each.dtype for each in weights.held.values() if each.is_floating_point())
        config.dtype = next(floats, config.dtype)
        config.save_pretrained(draft)
        if model.can_generate():
            # Its own save_pretrained refuses some settings that published models have.
            model.generation_config.to_json_file(draft / "generation_config.json")
        everyone = {name: keys for theirs, _ in written for name, keys in theirs.items()}
        drafts.publish_shards(draft, folder, everyone, sum(size for _, size in written))

    job.on_leader(publish)


def _files(weights: _Weights, limit: int) -> Iterator[list[str]]:
    """The names for each file. Weights that the checkpoint's format fuses stay together."""
    table = [each.reverse_transform() for each in weights.skeleton.model._weight_conversions[::-1]]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    fused = defaultdict(list)
    for name in weights.tensors:
        fused[loading.rename_source_key(name, [], converters)[0]].append(name)
    file: list[str] = []
    size = 0
    for names in fused.values():
        if len({weights.writers.get(name, 0) for name in names}) > 1:
            raise Error(
                f"preshape: cannot save {listed(names)}, which the checkpoint's format fuses, from "
                "different stages; cut the model between its blocks"
            )
        more = sum(weights.tensors[name].nbytes for name in names)
        if file and size + more > limit:
            yield file
            file, size = [], 0
        file, size = file + names, size + more
    yield file


def _save_adapters(weights: _Weights, draft: Path, folder: Path) -> None:
    """PEFT's format is one file, so rank 0 gathers the adapters, and nothing else."""
    adapted, saved = weights.skeleton.adapted, adapter_tensors(weights.skeleton)
    names = [name for name, tensor in weights.tensors.items() if tensor in saved]
    if lost := [
        name for name, each in weights.held.items() if each.requires_grad and name not in names
    ]:
        call(
            "warn",
            f"{listed(lost)} can be trained, but PEFT saves only adapters and modules_to_save",
        )
    everyone: list[Any] | None = [None] * dist.get_world_size() if job.is_leader() else None
    dist.gather_object(weights.collect(names), everyone, dst=0)

    @_writing(folder)
    def publish() -> None:
        parts = [weights.unused(names), *(everyone or ())]
        values = {weights.tensors[name]: each for part in parts for name, each in part.items()}
        state = adapted.state_dict(keep_vars=True)
        state = {name: values.get(tensor, tensor) for name, tensor in state.items()}
        adapted.save_pretrained(draft, state_dict=state, save_embedding_layers=False)
        if (folder / "README.md").exists():
            (draft / "README.md").unlink()
        drafts.publish_files(draft, folder, "adapter_model.safetensors")

    job.on_leader(publish)
