"""What the fork server loads once for all ranks. It runs no kernel, so forking stays safe."""

import gc
from importlib import import_module

import preshape

from tests.megatron_core import shims

# As under PRESHAPE=1, the host is installed in the middle of Megatron's own imports.
preshape.enable()
shims.import_megatron()
preshape.disable()
for name in ("pytest", "tests.megatron_core.gpt"):
    import_module(name)
gc.freeze()
