"""Two hosts, as network namespaces joined by a virtual cable."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack

import preshape
import pytest
import torch.distributed as dist

from tests.plugin.ranks import run
from tests.plugin.trainer import Trainer, assert_no_round, data, layers, traces

CLONE_NEWNET = 0x40000000


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"preshape-{os.getpid()}-{index}" for index in range(2)]
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    with ExitStack() as stack:
        for name in names:
            try:
                ip(f"netns add {name}")
            except subprocess.CalledProcessError:
                pytest.skip("needs the right to make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for index, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{index + 1}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def on_host(names, caches):
    rank = int(os.environ["RANK"])
    with open(f"/run/netns/{names[rank]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "cable"
    dist.init_process_group("gloo", init_method="tcp://192.0.2.1:29500", rank=rank, world_size=2)
    preshape.enable(cache_dir=caches[rank], strict=True)
    trainer = Trainer(layers(None, None, None, None), "Interleaved1F1B")
    for length in (5, 8):
        trainer.step(data(8, length))
    return trainer.counts


def test_one_warm_and_one_cold_host_train_right(hosts, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for caches, expected in [
        ((first, second), [4, 2]),
        ((first, tmp_path / "new"), [0, 2]),
        ((tmp_path / "newer", second), [4, 0]),
    ]:
        outcomes = run(2, on_host, hosts, caches, backend=None)
        assert_no_round(outcomes)
        assert traces(outcomes) == expected
