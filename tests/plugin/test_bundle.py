"""Bundles that do not fit the job. tests/tools/test_warm.py has those that do."""

import json
import zipfile

import preshape
import pytest
from preshape import _bundle

from tests.plugin.ranks import logs, run
from tests.plugin.trainer import Trainer, data, layers


def train(named):
    preshape.enable(**({"bundle": named} if named else {}))
    Trainer(layers(None, None)).step(data())


def make(folder, name="inductor/ab/kernel.py", **facts):
    manifest = {"format": "preshape-bundle", "version": 1, "id": "0" * 32, "staging": "/made/here"}
    with zipfile.ZipFile(folder / "job.zip", "w") as archive:
        archive.writestr(
            "manifest.json", json.dumps(manifest | {"facts": _bundle.facts_of("cpu") | facts})
        )
        archive.writestr("triton/cd/__grp__kernel.json", '["/made/here/triton/cd/kernel.cubin"]')
        archive.writestr(name, "kernel text")
    return folder / "job.zip"


def start(folder, bundle):
    homes = {name: folder / "host" / part for part, name in _bundle.VARIABLES.items()}
    return logs(run(2, train, bundle, **homes))


def test_it_is_unpacked_only_when_named_and_only_once(tmp_path):
    bundle, kernel = make(tmp_path), tmp_path / "host/inductor/ab/kernel.py"
    start(tmp_path, None)
    assert not kernel.exists()
    log = start(tmp_path, bundle)
    assert log.count("bundle") == 1
    assert f"rank 0 used the bundle {bundle}; Inductor compiled nothing" in log
    group = json.loads((tmp_path / "host/triton/cd/__grp__kernel.json").read_text())
    assert group == [str(tmp_path / "host/triton/cd/kernel.cubin")]
    kernel.unlink()
    start(tmp_path, bundle)
    assert not kernel.exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("version", "is a miss, so the job starts without it: it was made for PyTorch 2.9"),
        ("device", "it was made for the device H100"),
        ("escape", "inductor/../../escaped lies outside the caches"),
        ("absolute", "lies outside the caches"),
        ("flipped", "kernel.py is damaged"),
        ("cut", "not a zip file"),
        ("absent", "No such file"),
    ],
)
def test_a_bundle_that_cannot_serve_costs_one_warning_and_writes_nothing(fault, message, tmp_path):
    names = {"escape": "inductor/../../escaped", "absolute": str(tmp_path / "escaped")}
    facts = {"version": {"PyTorch": "2.9"}, "device": {"the device": "H100"}}
    bundle = make(tmp_path, names.get(fault, "inductor/ab/kernel.py"), **facts.get(fault, {}))
    whole = bundle.read_bytes()
    bundle.write_bytes(
        {"flipped": whole.replace(b"l text", b"l test"), "cut": whole[:200]}.get(fault, whole)
    )
    if fault == "absent":
        bundle.unlink()
    log = start(tmp_path, bundle)
    assert log.count("the bundle") == 1 and message in log
    assert not list(tmp_path.rglob("*kernel*")) and not list(tmp_path.rglob("escaped"))
