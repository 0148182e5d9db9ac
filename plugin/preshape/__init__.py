"""Static shapes for pipeline-parallel training: no warm-up round before the first step."""

# `import torch` imports this package to honour PRESHAPE=1, so it loads nothing until it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._api import add_arguments, attach, bind, disable, enable
    from ._exported.loading import load_weights
    from ._exported.stage import stage_module
    from ._native import Error
    from ._pipelining.ties.clipping import clip_grad_norm_
    from ._pipelining.ties.tying import tie_weights
    from ._plan import Plan, plan
    from ._pretrained.model import PipelinedModel, from_pretrained

__all__ = [
    "Error",
    "PipelinedModel",
    "Plan",
    "add_arguments",
    "attach",
    "bind",
    "clip_grad_norm_",
    "disable",
    "enable",
    "from_pretrained",
    "load_weights",
    "plan",
    "stage_module",
    "tie_weights",
]

_HOMES = {"Error": "_native", "Plan": "_plan", "plan": "_plan"}
_HOMES |= {"stage_module": "_exported.stage", "load_weights": "_exported.loading"}
_HOMES |= {"clip_grad_norm_": "_pipelining.ties.clipping"}
_HOMES |= {"tie_weights": "_pipelining.ties.tying"}
_HOMES |= {"from_pretrained": "_pretrained.model", "PipelinedModel": "_pretrained.model"}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "__version__":
        return import_module("._native", __name__).call("version")
    if name not in __all__:
        raise AttributeError(f"module 'preshape' has no attribute {name!r}")
    return getattr(import_module("." + _HOMES.get(name, "_api"), __name__), name)


def __dir__() -> list[str]:
    return __all__
