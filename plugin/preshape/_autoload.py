"""The `torch.backends` entry point, which makes PRESHAPE=1 work with no import in the trainer."""

import os


def autoload() -> None:
    """Runs at the end of every `import torch`, so it does next to nothing when preshape is off."""
    if os.environ.get("PRESHAPE_REHEARSAL"):
        from ._warm.setting import install

        install()
    if os.environ.get("PRESHAPE", "") not in ("", "0"):
        from . import _trainers
        from ._import_hook import after_import

        after_import("torch.distributed.pipelining", _enable)
        _trainers.enable({})


def _enable() -> None:
    from ._api import runtime

    if (hooks := runtime()) is not None:
        hooks.follow_environment()
