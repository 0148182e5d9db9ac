"""Fills a stage from a checkpoint."""

from __future__ import annotations

import pathlib
import warnings
from collections.abc import Callable, Collection, Container
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from .._native import Error, call
from .._plan import Path
from .fitting import check_fit, is_narrow
from .names import listed
from .optional import has_transformers

# Each tensor to fill, with the keys under which a checkpoint may hold it.
_Wanted = list[tuple[list[str], torch.Tensor]]


def load_weights(
    stage: nn.Module, folder: Path, rename: Callable[[str], str] = lambda name: name
) -> None:
    """Fills a stage from a folder of safetensors files, or from a distributed checkpoint.

    It reads only the stage's weights, and of a sharded one only this rank's part. Call it after
    `fully_shard` and `to_empty`. `rename` turns a name in the model into that in the checkpoint.
    A transformers model's keys are renamed and fused as its `from_pretrained` does.
    """
    if any(parameter.is_meta for parameter in stage.parameters()):
        raise Error(
            "preshape: the stage is on the meta device; call its to_empty(device=...) first"
        )
    aliases: dict[str, list[str]] = {}
    for module in stage.modules():
        aliases |= vars(module).get("_preshape_aliases", {})
    wanted = [
        ([rename(each) for each in (name, *aliases.get(name, ()))], tensor)
        for name, tensor in get_model_state_dict(stage).items()
    ]
    place = pathlib.Path(folder).expanduser()
    if (place / ".metadata").exists():
        _from_distributed(wanted, place, dcp.FileSystemReader(place))
    elif any(place.glob("shard-*-model-*.safetensors")):
        # Each rank's parts, as torch.distributed.checkpoint writes them in this format.
        _from_distributed(wanted, place, dcp.HuggingFaceStorageReader(str(place)))
    else:
        _from_safetensors(wanted, place)


def _from_safetensors(wanted: _Wanted, place: pathlib.Path) -> None:
    from .checkpoint import Checkpoint, refuse_quantised
    from .shards import Shards, read_json

    try:
        config = read_json(place / "config.json")
    except Error:
        config = {}
    # A stage that was exported with quantised layers holds their scales as weights of its own.
    if not any(is_narrow(tensor.dtype) for _, tensor in wanted):
        refuse_quantised(config, place)
    shards, model = Shards(place, config), _transformers_model(config, place)
    # A host may have been given only its own stages' files.
    absent = {name for name in set(shards.files.values()) if not (place / name).exists()}
    for key, name in shards.files.items():
        if name not in absent:
            shards.shape(key)

    names = list(model.state_dict()) if model is not None else []
    checkpoint = Checkpoint(shards, model, names)
    if not all(any(checkpoint.with_own_prefix(k) in checkpoint for k in ks) for ks, _ in wanted):
        shards.add_other_files()
        checkpoint = Checkpoint(shards, model, names)
    found = [
        (_key(list(map(checkpoint.with_own_prefix, keys)), checkpoint, shards.files, place), tensor)
        for keys, tensor in wanted
    ]
    for key, tensor in found:
        checkpoint.read_into(key, tensor)
    if absent:
        call("warn", f"{place} is missing {listed(sorted(absent))}, which another stage may need")


def _transformers_model(config: dict[str, Any], place: pathlib.Path) -> Any:
    """The folder's model on the meta device, or None if transformers does not know it."""
    if "model_type" not in config or not has_transformers():
        return None
    import transformers
    from transformers.initialization import meta_device_safe_creation_ops

    try:
        kind = getattr(transformers, (config.get("architectures") or [""])[0], None)
        if kind is None or config["model_type"] not in transformers.CONFIG_MAPPING:
            return None
        with torch.device("meta"), meta_device_safe_creation_ops():
            settings = kind.config_class.from_pretrained(place)
            return kind._from_config(settings, attn_implementation="eager")
    except Exception as error:
        cause = " ".join(str(error).split())
        call("warn", f"transformers cannot build {place}, so its keys are not converted: {cause}")
        return None


def _from_distributed(wanted: _Wanted, place: pathlib.Path, reader: Any) -> None:
    try:
        held = reader.read_metadata().state_dict_metadata
    except Exception as error:
        raise Error(f"preshape: cannot read {place}: {error}") from error
    # Tied weights of one stage have one key, and each is read in a round of its own.
    rounds: list[dict[str, torch.Tensor]] = [{}]
    for keys, tensor in wanted:
        key = _key(keys, held, held, place)
        if not isinstance(stored := held[key], dcp.TensorStorageMetadata):
            raise Error(f"preshape: {key} is no tensor in {place}")
        check_fit(key, place, stored.size, stored.properties.dtype, tensor)
        if key in rounds[-1]:
            rounds.append({})
        rounds[-1][key] = tensor
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        for tensors in rounds:
            try:
                dcp.load(tensors, storage_reader=reader, no_dist=True)
            except dcp.CheckpointException as failure:
                (cause, _), *_ = failure.failures.values()
                raise Error(f"preshape: cannot read {place}: {cause}") from cause


def _key(keys: list[str], held: Container[str], stored: Collection[str], place: object) -> str:
    """The first of `keys` that is held. A hint names only a key that differs by a prefix alone."""
    for key in keys:
        if key in held:
            return key
    key = keys[0]
    alike = [each for each in stored if key.endswith(f".{each}") or each.endswith(f".{key}")]
    hint = f"; if it is {alike[0]} there, pass `rename`" if len(alike) == 1 else ""
    raise Error(f"preshape: {place} has no {key}{hint}")
