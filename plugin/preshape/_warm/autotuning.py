"""Makes the autotuners in Inductor's cache find their results after the cache has moved.

Inductor pickles each autotuner with the absolute paths of its kernel and of its results. Here those
are pickled as a call that joins them to the cache folder of the process that loads them, so the job
needs no patch.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any


@dataclass
class _Call:
    """Is unpickled, and deep-copied, as the result of `function(*arguments)`."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def make_paths_relative() -> None:
    from torch._inductor.runtime.autotune_cache import AutotuneCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    for kind in (CachingAutotuner, AutotuneCache):
        kind.__getstate__ = _with_relative_paths(kind.__getstate__)


def _with_relative_paths(get_state: Any) -> Any:
    return lambda owner: {name: _relative(value) for name, value in get_state(owner).items()}


def _relative(value: Any) -> Any:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    if type(value) is tuple:
        return tuple(map(_relative, value))
    if type(value) is str and value.startswith(folder := cache_dir() + os.sep):
        return _Call(os.path.join, (_Call(cache_dir, ()), value.removeprefix(folder)))
    return value
