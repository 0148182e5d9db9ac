"""What a rehearsal has compiled, and whether other ranks could use it."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._bundle import compile_cache_counts
from .._import_hook import after_import

_COLLECTIVE = re.compile(r"torch\.ops\.(_?c10d\w*|_dtensor|symm_mem|device_mesh)\.")


class CompiledGraphs:
    """Watches the graphs that torch.compile makes from now on, whether or not they are cached."""

    def __init__(self) -> None:
        self._saw_mesh = False
        after_import("torch._dynamo.output_graph", self._watch)

    def findings(self) -> dict[str, Any]:
        dynamo = sys.modules.get("torch._dynamo.utils")
        hits, misses, bypasses = compile_cache_counts()
        return {
            "compiles": dynamo.counters["stats"]["unique_graphs"] if dynamo else 0,
            "compile_seconds": dynamo.calculate_time_spent()["total_wall_time"] if dynamo else 0,
            "cached_graphs": hits + misses,
            "uncached_graphs": bypasses,
            # A graph's key holds each mesh and group that it uses, and so differs between replicas.
            "graphs_name_ranks": self._saw_mesh or _code_has_collectives(),
        }

    def _watch(self) -> None:
        from torch._dynamo.output_graph import OutputGraph

        compile_graph = OutputGraph.call_user_compiler

        def watching(output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            for node in module.graph.nodes:
                value = node.meta.get("example_value")
                value = getattr(value, "real_obj", value)
                self._saw_mesh |= isinstance(value, DTensor | DeviceMesh | dist.ProcessGroup)
            return compile_graph(output, module, *args, **kwargs)

        OutputGraph.call_user_compiler = watching


def _code_has_collectives() -> bool:
    codecache = sys.modules.get("torch._inductor.codecache")
    modules = codecache.PyCodeCache.modules if codecache else []
    return any(_COLLECTIVE.search(Path(module.__file__).read_text()) for module in modules)
