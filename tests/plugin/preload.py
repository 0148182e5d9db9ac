"""What the fork server loads once for all ranks. It runs no kernel, so forking stays safe."""

import gc
from contextlib import suppress
from importlib import import_module

import preshape

MODULES = """
pytest torch.distributed.checkpoint torch.testing._comparison torch._dynamo.backends.common
preshape._api preshape._pipelining.hooks preshape._exported.stage tests.plugin.trainer
tests.plugin.models examples.train
"""

for name in MODULES.split():
    with suppress(ImportError):
        import_module(name)
assert preshape.__version__
gc.freeze()
