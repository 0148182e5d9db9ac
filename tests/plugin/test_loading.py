"""How preshape gets switched on."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import preshape
import pytest

from tests.plugin.ranks import launch, logs, run, values
from tests.plugin.trainer import Trainer, data, layers


def python(*arguments, **variables):
    environment = os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_variable_alone_is_enough_and_survives_an_elastic_restart():
    launcher = "-m torch.distributed.run --nnodes 1 --nproc-per-node 2 --max-restarts 1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    script = Path(__file__).with_name("unmodified_trainer.py")
    done = python(*launcher.split(), *rendezvous.split(), script, PRESHAPE="1")
    # Some versions of Gloo print their connections.
    steps = [line for line in done.stdout.splitlines() if line and "connected" not in line]
    assert steps == ["0 [4, 3, 4]", "1 [4, 3, 4]", "1 [4, 5, 4]", "1 [4, 7, 4]"]
    assert (
        done.stderr.count("preshape: cache miss") == done.stderr.count("preshape: cache hit") == 1
    )


def test_unset_it_loads_and_patches_nothing():
    program = """
import sys, torch.distributed.pipelining as p
print(sorted(name for name in sys.modules if name.startswith("preshape")))
print("libpreshape" in open("/proc/self/maps").read(), hasattr(p.ScheduleGPipe.step, "__wrapped__"))
"""
    assert python("-c", program).stdout == "['preshape', 'preshape._autoload']\nFalse False\n"


def with_flags(flags):
    parser = argparse.ArgumentParser()
    preshape.add_arguments(parser)
    preshape.enable(parser.parse_args(flags))
    trainer = Trainer(layers(None, None))
    trainer.step(data())
    return trainer.counts["extra_forwards"] == 0


@pytest.mark.parametrize(
    ("flags", "variable", "on"),
    [
        ([], "", False),
        ([], " True", True),
        (["--preshape"], "0", True),
        (["--no-preshape"], "on", False),
        (["--preshape"], "measure", False),
    ],
)
def test_a_flag_overrides_the_variable(flags, variable, on):
    assert values(run(2, with_flags, flags, PRESHAPE=variable)) == [on, on]


def test_a_path_may_hold_a_tilde_and_spaces(tmp_path):
    run(2, with_flags, ["--preshape", "--preshape-cache-dir", "~/my cache"], HOME=tmp_path)
    assert list((tmp_path / "my cache").iterdir())


def test_a_misspelt_value_or_variable_gets_a_message():
    assert (
        "PRESHAPE=shadwo is not understood" in launch(2, with_flags, [], PRESHAPE="shadwo")[0].error
    )
    outcomes = run(2, with_flags, ["--preshape"], PRESHAPE_STRIKT=1)
    assert "did you mean PRESHAPE_STRICT?" in logs(outcomes)


def unknown_version():
    from preshape._pipelining import versions

    versions.choose = lambda: None
    return with_flags(["--preshape"])


def test_an_unknown_pytorch_falls_back_with_a_warning():
    outcomes = run(2, unknown_version)
    assert values(outcomes) == [False, False] and "not one that preshape knows" in logs(outcomes)


def test_bad_arguments():
    with pytest.raises(TypeError, match="no option 'stirct'"):
        preshape.enable(stirct=True)
    with pytest.raises(preshape.Error, match="expected a pipeline schedule"):
        preshape.attach(object())


def test_looking_for_the_module_first_does_not_disable_the_variable():
    program = """
import importlib.util, torch
assert importlib.util.find_spec("torch.distributed.pipelining")
import torch.distributed.pipelining as p
print(hasattr(p.ScheduleGPipe.step, "__wrapped__"))
"""
    assert python("-c", program, PRESHAPE="1").stdout == "True\n"


def test_a_pytorch_that_lacks_a_part_never_fails_at_import():
    program = """
import torch, torch._dynamo, torch._subclasses.fake_tensor as fakes, torch.distributed.fsdp
import torch.distributed.tensor, torch.export
del fakes.DataDependentOutputException
import torch.distributed.pipelining, preshape
preshape.enable()
"""
    assert "is not one that preshape knows" in python("-c", program, PRESHAPE="1").stderr
