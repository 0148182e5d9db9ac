"""Lets Inductor's cache recognise a tensor-parallel graph that another process compiled."""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

from ._import_hook import after_import


@cache
def stabilize() -> None:
    """Inductor's key holds the pickled DeviceMesh, and with it the hash that the mesh has memoized.
    That hash differs in each process, so such a graph would never hit. The rest of the mesh,
    from which the hash is computed, stays in the key."""
    after_import("torch._inductor.codecache", _patch_pickler)


def _patch_pickler() -> None:
    from torch._inductor.codecache import FxGraphCachePickler
    from torch.distributed.device_mesh import DeviceMesh

    start = FxGraphCachePickler.__init__

    @wraps(start)
    def start_with_reducer(pickler: Any, *args: Any, **kwargs: Any) -> None:
        start(pickler, *args, **kwargs)
        pickler.dispatch_table[DeviceMesh] = _reduce_mesh

    FxGraphCachePickler.__init__ = start_with_reducer


def _reduce_mesh(mesh: Any) -> tuple[Any, ...]:
    build, arguments, state, *_ = mesh.__reduce_ex__(2)
    return build, arguments, {name: value for name, value in state.items() if name != "_hash"}
