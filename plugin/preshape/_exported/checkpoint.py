"""A safetensors checkpoint under a model's own names.

transformers renames, fuses and splits keys as it loads. Its tables and operations do so here too.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from .._native import Error
from .fitting import check_fit, own_region
from .names import local
from .shards import Shards


def refuse_quantised(config: dict[str, Any], place: object) -> None:
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and (settings := section.get("quantization_config")):
            method = settings.get("quant_method") or "bitsandbytes"
            raise Error(
                f"preshape: {place} is quantised ({method}), and preshape loads no quantised "
                "weights; use a checkpoint that is not quantised"
            )


@dataclass
class _Conversion:
    """Keys that one of transformers' converters turns into one or more weights."""

    converter: Any
    first_name: str
    # The converter's pattern that each key matched, in the order in which they are joined.
    patterns: dict[str, str] = field(default_factory=dict)


class Checkpoint:
    """`model` is a transformers model on the meta device, or None if keys are taken as they are.
    `names` are those of all its weights, whichever stage has them."""

    def __init__(self, shards: Shards, model: Any, names: Iterable[str]) -> None:
        self.shards, self._model = shards, model
        self._sources: dict[str, str | _Conversion] = {key: key for key in shards.files}
        # The entries of transformers' tables that these keys needed.
        self.transforms: list[Any] = []
        # The keys that become weights of other names by way of an operation.
        self._operands: set[str] = set()
        if model is not None:
            converted = self._converted(dict.fromkeys(names, True))
            self._sources |= converted
            self._operands -= converted.keys()

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def with_own_prefix(self, name: str) -> str:
        """Adds or removes the base model's prefix, where only one of two models has a head."""
        if self._model is None or (name in self and name not in self._operands):
            return name
        prefix = f"{self._model.base_model_prefix}."
        others = {name.removeprefix(prefix), prefix + name} - self._operands
        return min((each for each in others if each in self), key=len, default=name)

    def fits(self, name: str, target: torch.Tensor) -> bool:
        source = self._sources[name]
        return not isinstance(source, str) or self.shards.shape(source) == list(target.shape)

    def are_equal(self, name: str, other: str) -> bool:
        first, second = self._sources[name], self._sources[other]
        if isinstance(first, str) and isinstance(second, str):
            return self.shards.are_equal(first, second)
        return torch.equal(self._read(name), self._read(other))

    def read_into(self, name: str, target: torch.Tensor) -> None:
        """Of a sharded target it fills this rank's part."""
        if isinstance(source := self._sources[name], str):
            self.shards.read_into(source, target)
            return
        whole = self._read(name)
        check_fit(name, self.shards.folder, whole.shape, whole.dtype, target)
        if local(target).numel():
            local(target).detach().copy_(whole[own_region(target)])

    def _read(self, name: str) -> torch.Tensor:
        if isinstance(source := self._sources[name], str):
            return self.shards.read(source)
        converter = copy.deepcopy(source.converter)
        for key, pattern in source.patterns.items():
            converter.add_tensor(source.first_name, key, pattern, partial(self.shards.read, key))
        try:
            made = converter.convert(
                source.first_name, model=self._model, config=self._model.config
            )
            return made[name][0] if isinstance(made[name], list) else made[name]
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"preshape: transformers cannot make {name} from the keys in "
                f"{self.shards.folder}: {error}"
            ) from error

    def _converted(self, names: dict[str, bool]) -> dict[str, str | _Conversion]:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        table = get_model_conversion_mapping(self._model)
        renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in table if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = self._model.base_model_prefix
        sources: dict[str, Any] = {}
        for key in sorted(self.shards.files, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, names)
            if name not in names and key in names:
                name, pattern = key, None
            if pattern is None:
                if name == key or name not in sources:
                    sources[name] = key
                continue
            self._operands.add(key)
            converter = by_pattern[pattern]
            conversion = sources.setdefault(name, _Conversion(converter, name))
            if isinstance(conversion, _Conversion):
                conversion.patterns[key] = pattern
                for target in converter.target_patterns[1:]:
                    sources[name.replace(converter.target_patterns[0], target)] = conversion
        self.transforms = [each for each in table if each.was_used()]
        return sources
