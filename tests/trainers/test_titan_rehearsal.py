"""torchtitan as real GPU jobs configure it: with FlexAttention, and with tensor parallelism."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trainers.test_trainers import needs, train

pytestmark = needs("torchtitan")


def test_its_own_flex_attention_is_traced(tmp_path, monkeypatch):
    monkeypatch.setenv("TITAN_FLEX", "1")
    train("titan_trainer.py", "1F1B", [32, 48, 16, 24], "1", tmp_path, ranks=2)
    steps = [json.loads(line) for line in (tmp_path / "rank0.jsonl").read_text().splitlines()]
    assert steps[0]["traces"] > 0 and steps[-1]["traces"] == 0
    for step in steps:
        (boundary,) = step["boundaries"]
        assert (boundary["state"], boundary["corrections"]) == ("inferred", 0)


@pytest.mark.timeout(1800)
def test_every_rank_of_a_three_dimensional_job_starts_from_a_moved_bundle(tmp_path, monkeypatch):
    def move_caches(host):
        for name in ("PRESHAPE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            monkeypatch.setenv(name, str(tmp_path / host / name))

    monkeypatch.setenv("TITAN_COMPILE", "1")
    monkeypatch.setenv("TITAN_TENSOR", "2")
    move_caches("rehearsal")
    bundle, script = tmp_path / "job.zip", Path(__file__).with_name("titan_trainer.py")
    options = [
        "warm",
        "--world-size",
        "8",
        "--jobs",
        "2",
        "--json",
        "-o",
        bundle,
        "--",
        sys.executable,
    ]
    command = [Path(sys.executable).with_name("preshape"), *options, script, "1F1B", "[32]"]
    findings = json.loads(subprocess.check_output(command))
    print(f"8 ranks were rehearsed in {findings['seconds']:.0f} s")
    assert sorted(stage["rank"] for stage in findings["stages"]) == list(range(8))
    assert not findings["misses"] and not findings["warnings"]

    move_caches("job")
    monkeypatch.setenv("PRESHAPE_BUNDLE", str(bundle))
    ours, counts = train("titan_trainer.py", "1F1B", [32] * 3, "1", tmp_path / "ours", 8)
    assert not any(counts.values())
    for rank in range(8):
        hits, misses, bypasses = json.loads((tmp_path / f"ours/cache{rank}.json").read_text())
        assert hits > 0 and misses == bypasses == 0, f"rank {rank}"
    monkeypatch.delenv("PRESHAPE_BUNDLE")
    stock, _ = train("titan_trainer.py", "1F1B", [32] * 3, "measure", tmp_path / "stock", 8)
    assert ours == stock and len(stock) == 12
