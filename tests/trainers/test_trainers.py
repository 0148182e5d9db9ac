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


def rehearse_titan(ranks):
    script = Path(__file__).with_name("titan_trainer.py")
    options = ["warm", "--world-size", str(ranks), "--json", "--", sys.executable]
    command = [Path(sys.executable).with_name("preshape"), *options, script, "1F1B", "[32]"]
    summary = json.loads(subprocess.check_output(command))
    print(f"{ranks} ranks were rehearsed in {summary['seconds']:.0f} s")
    return summary["stages"]


@needs("torchtitan")
def test_torchtitan_is_rehearsed_as_a_job_of_64_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("TITAN_COMPILE", "1")
    monkeypatch.setenv("TITAN_DEPTH", "4")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    stages = rehearse_titan(64)
    assert [stage["rank"] for stage in stages] == [0, 16, 32, 48]
    assert all(stage["primed"] and stage["compiles"] for stage in stages)


@needs("torchtitan")
def test_rehearsed_torchtitan_neither_traces_nor_compiles_anew(tmp_path, monkeypatch):
    monkeypatch.setenv("TITAN_COMPILE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    rehearse_titan(4)
    ours, counts = train("titan_trainer.py", "1F1B", [32] * 3, "1", tmp_path / "ours", 4)
    assert not any(counts.values())
    for rank in range(4):
        hits, misses, bypasses = json.loads((tmp_path / f"ours/cache{rank}.json").read_text())
        assert hits > 0 and misses == bypasses == 0
    stock, _ = train("titan_trainer.py", "1F1B", [32] * 3, "measure", tmp_path / "stock", 4)
    assert ours == stock and len(stock) == 12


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


@needs("nemo_automodel")
def test_nemo_gives_each_microbatch_its_own_images(tmp_path):
    """NeMo rewinds the images after the first forward if the schedule says that it will probe."""
    stock, counts = train("nemo_trainer.py", "images", [16] * 2, "measure", tmp_path / "stock")
    assert len(stock) == 8 and counts["probe_forwards"] == 2
    for option, primed in [("images", False), ("compiled images", True)]:
        ours, _ = train("nemo_trainer.py", option, [16] * 2, "1", tmp_path / option)
        assert ours == stock
        reports = [file.read_text() for file in (tmp_path / option).glob("*.jsonl")]
        assert ['"prime"' in report for report in reports] == [primed] * 2
