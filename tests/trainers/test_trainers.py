"""Real trainers with PRESHAPE=1 and no other change. `make trainers` installs them."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason="run `make trainers`")


def train(script, option, lengths, mode, folder, ranks=2):
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [*launcher.split(), *rendezvous.split(), Path(__file__).with_name(script), option]
    variables = {"PRESHAPE": mode, "PRESHAPE_STRICT": "1", "PRESHAPE_REPORT": str(folder)}
    done = subprocess.run(
        [sys.executable, *command, json.dumps(lengths)],
        env=os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    lines = [line for file in folder.glob("*.jsonl") for line in file.read_text().splitlines()]
    records = [json.loads(line) for line in lines]
    assert len(records) == ranks * len(lengths)
    totals = {
        name: sum(record[name] for record in records)
        for name in ("warmup_messages", "probe_forwards", "traces")
    }
    return json.loads(done.stdout.splitlines()[-1]), totals


@needs("torchtitan")
@pytest.mark.parametrize(("schedule", "ranks"), [("1F1B", 2), ("Interleaved1F1B", 4)])
def test_torchtitan(schedule, ranks, tmp_path):
    def titan(lengths, mode, name):
        return train("titan_trainer.py", schedule, lengths, mode, tmp_path / name, ranks)

    stock, counts = titan([32] * 3, "measure", "stock")
    assert len(stock) == 12 and counts["probe_forwards"] > 0
    cold, counts = titan([32, 32, 32, 48, 16], "1", "cold")
    assert cold[:12] == stock
    assert counts["warmup_messages"] == counts["probe_forwards"] == 0
    warm, counts = titan([32, 32, 32, 48, 16], "1", "warm")
    assert warm == cold and not any(counts.values())


@needs("nemo_automodel")
def test_nemo_automodel(tmp_path):
    def nemo(option, mode, name):
        return train("nemo_trainer.py", option, [16, 24, 9], mode, tmp_path / name)

    stock, _ = nemo("formula", "measure", "stock")
    cold, counts = nemo("plain", "1", "cold")
    assert len(stock) == 12 and cold == stock
    assert counts["warmup_messages"] == counts["probe_forwards"] == 0
    warm, counts = nemo("formula", "1", "warm")
    assert warm == stock and not any(counts.values())
