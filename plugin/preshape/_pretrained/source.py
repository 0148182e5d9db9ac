"""Finds a model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub

from .._exported.shards import Shards, file_names, read_json
from .._native import Error
from .job import summary

# The keywords of transformers' from_pretrained that say which files are meant.
OPTIONS = ("revision", "variant", "token", "cache_dir", "local_files_only")
# Where transformers finds this file, it applies the adapter that it describes.
ADAPTER = "adapter_config.json"


class Source:
    """Of a model on the Hub, a rank downloads the config, and only the shards that it reads."""

    def __init__(self, name: str, variant: str | None = None, **hub: Any) -> None:
        self.name, self._variant, self._hub = name, variant, hub
        self.folder = Path(os.path.expanduser(name)).absolute()
        self._is_remote = not self.folder.is_dir()
        if self._is_remote:
            with _explained(f"{name} is no folder, and no model that the Hugging Face Hub gives"):
                small = ["config.json", "generation_config.json", ADAPTER, file_names(variant)[1]]
                self.folder = Path(
                    huggingface_hub.snapshot_download(name, allow_patterns=small, **hub)
                )
            # A snapshot's folder is named after its commit.
            self._hub = hub | {"revision": self.folder.name}
        if (self.folder / ADAPTER).exists():
            raise Error(
                f"preshape: {name} holds a PEFT adapter ({ADAPTER}), and only whole models can be "
                "loaded; name its base model, or merge it into that first with merge_and_unload()"
            )
        if not (self.folder / "config.json").exists():
            raise Error(f"preshape: {name} has no config.json, so it is no transformers model")

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    def shards(self) -> Shards:
        """Of a folder it checks all files at once, so that a damaged one is found early."""
        fetch = self._download if self._is_remote else None
        shards = Shards(self.folder, self.config(), self._variant, fetch)
        for key in () if fetch else shards.files:
            shards.shape(key)
        return shards

    def _download(self, file: str) -> None:
        with _explained(f"cannot download {file} of {self.name}"):
            huggingface_hub.hf_hub_download(self.name, file, **self._hub)


@contextmanager
def _explained(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Error(f"preshape: {message} ({summary(error)})") from error
