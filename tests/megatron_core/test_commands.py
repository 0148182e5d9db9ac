"""The example, unchanged, under PRESHAPE=1, `preshape time` and `preshape warm`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PRESHAPE = str(Path(sys.executable).with_name("preshape"))
SHIMS = [] if torch.cuda.device_count() else [ROOT / "tests/megatron_core/shims.py"]
EXAMPLE = [*SHIMS, ROOT / "examples/megatron_gpt.py", "--microbatches", "2", "--steps", "3"]
LAUNCHER = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
JOB = [sys.executable, *LAUNCHER.split(), *EXAMPLE]


def execute(folder, *command, **variables):
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_preshape_time_compares_the_example_with_stock(tmp_path):
    command = [PRESHAPE, "time", "--runs", "1", "--json", "--", *JOB, "--chunks", "2"]
    found = json.loads(execute(tmp_path, *command, TORCHDYNAMO_DISABLE=1).stdout)
    settings = [found[name] for name in ("off", "cold", "warm")]
    assert [each["cache"] for each in settings] == ["none", "miss", "hit"]
    assert [each["ranks"][0]["mode"] for each in settings] == ["stock", "planned", "planned"]
    assert all(rank["phases"]["compute"] > 0 for each in settings for rank in each["ranks"])
    assert found["cold"]["headers"]["median"] > found["warm"]["headers"]["median"]


@pytest.mark.timeout(1800)
def test_a_job_that_starts_from_a_bundle_never_misses_the_compile_cache(tmp_path):
    def caches(name):
        names = "PRESHAPE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        return {each: tmp_path / name / each for each in names}

    warm = [PRESHAPE, "warm", "--json", "--world-size", "2", "-o", "job.zip", "--", sys.executable]
    findings = json.loads(execute(tmp_path, *warm, *EXAMPLE, **caches("rehearsal")).stdout)
    assert [stage["rank"] for stage in findings["stages"]] == [0, 1]
    assert findings["stages"][0]["boundary"]["state"] == "learnt"
    assert findings["misses"] == findings["warnings"] == []
    variables = {"PRESHAPE": 1, "PRESHAPE_BUNDLE": "job.zip", "PRESHAPE_REPORT": "report"}
    job = execute(tmp_path, *JOB, **caches("job"), **variables, PRESHAPE_LOG="debug")
    counts = re.findall(r"used the bundle job.zip; (\d+) of its (\d+) compiles hit", job.stderr)
    assert len(counts) == 2 and all(hits == total != "0" for hits, total in counts), counts
    assert "cache hit for 2 stages" in job.stderr and job.stdout.count("loss") == 3
    for rank in range(2):
        steps = (tmp_path / f"report/rank{rank}.jsonl").read_text().splitlines()
        assert [json.loads(step)["compiles"] for step in steps[1:]] == [0, 0]
