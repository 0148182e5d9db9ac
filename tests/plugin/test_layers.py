"""The core knows no trainer, and only one folder knows the versions of PyTorch's pipeline code."""

import ast
import copy
import re
from pathlib import Path

import preshape
import pytest
import torch
import torch.distributed as dist

from tests.plugin.ranks import run, values
from tests.plugin.toy_host import ToyHost
from tests.plugin.trainer import as_tuple, data, layers, loss_of, state_of

PACKAGE = Path(preshape.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}


def imports(path):
    """Absolute names, such as preshape._core.host.Step."""
    for node in ast.walk(ast.parse(SOURCES[path])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ["preshape", *path.parts][: -node.level] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, a.name])) for a in node.names)


def importers(prefix):
    return {path.parts[0] for path in SOURCES if any(n.startswith(prefix) for n in imports(path))}


def test_only_its_host_imports_pytorchs_pipeline_code():
    assert importers("torch.distributed.pipelining") == {"_pipelining"}
    assert "_api.py" in importers("preshape._pipelining")
    assert not importers("preshape._pipelining") & {"_core", "_live"}


def test_only_its_host_imports_megatron_and_it_is_small():
    assert importers("megatron") == {"_megatron"}
    assert importers("preshape._megatron") == {"_megatron", "_trainers.py"}
    host = [text for path, text in SOURCES.items() if path.parts[0] == "_megatron"]
    assert sum(text.count("\n") for text in host) < 600


def test_only_versions_knows_what_differs_between_them():
    differing = re.compile(
        r"_user_meta|_stage_meta|_outputs_meta|inputs_meta|fwd_cache|_mesh_cache|_loss_kwarg_mbs"
        r"|metadata_inference|_shape_inference|_get_p2p_group|pipeline_order_with_comms"
    )
    folders = {str(path.parent) for path, text in SOURCES.items() if differing.search(text)}
    assert folders == {"_pipelining/versions"}


def test_the_core_types_its_stages():
    core = "".join(text for path, text in SOURCES.items() if path.parts[0] in ("_core", "_live"))
    assert "stage: Stage" in core and not re.search(r"(stage|schedule)s?: (\w+\[)?Any", core)


def with_the_toy_host():
    first = lambda layer, x: (layer.map(x)[:, x[0, :, 0] > -0.5], {"scale": 2})  # noqa: E731
    modules = layers(first, lambda layer, x, extra: layer.map(x) * extra["scale"], None)
    reference, module, calls = copy.deepcopy(modules), modules[dist.get_rank()], []
    module.register_forward_hook(lambda *_: calls.append(None))
    host = ToyHost(module, loss_of)
    for length in (9, 9, 14):
        batches, targets = [data(2, length) for _ in range(3)], torch.randn(3, 2)
        host.step(batches, targets)
        for value, target in zip(batches, targets, strict=True):
            for each in reference:
                value = each(*as_tuple(value))
            loss_of(value, target).backward()
        torch.testing.assert_close(state_of(module), state_of(reference[dist.get_rank()]))
    return host._pipeline.machine.call("checkpoint"), len(calls)


@pytest.mark.parametrize("prime", ["auto", "1"])
def test_a_toy_host_trains_on_the_core(prime):
    assert len(Path(__file__).with_name("toy_host.py").read_text().splitlines()) < 100
    checkpoints, calls = zip(*values(run(3, with_the_toy_host, PRESHAPE_PRIME=prime)), strict=True)
    assert len(set(checkpoints)) == 1 and "stage 1 of 3" in checkpoints[0]
    assert calls == (10 if prime == "1" else 9,) * 3
