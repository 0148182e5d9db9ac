"""These tests need the real megatron-core, which `make megatron` installs."""

import importlib.util

import torch

if importlib.util.find_spec("megatron") is None:
    collect_ignore_glob = ["test_*.py"]
# Importing Megatron starts CUDA, after which no rank that is forked could use it.
elif torch.cuda.device_count() == 0:
    from tests.plugin.ranks import CONTEXT

    CONTEXT.set_forkserver_preload(["tests.megatron_core.preload"])
