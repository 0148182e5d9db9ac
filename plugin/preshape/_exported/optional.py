"""transformers is optional."""

from __future__ import annotations

from importlib.util import find_spec

from torch.torch_version import TorchVersion

# The first release with which preshape has used its tables of renamed and fused keys.
OLDEST_TRANSFORMERS = "5.27"


def has_transformers() -> bool:
    if find_spec("transformers") is None:
        return False
    import transformers

    return TorchVersion(transformers.__version__) >= OLDEST_TRANSFORMERS
