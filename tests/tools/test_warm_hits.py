"""Jobs whose compiled graphs differ from rank to rank, and caches that have moved."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.plugin.ranks import run, values
from tests.tools.test_warm import TORCHRUN, scratch, slow, warm  # noqa: F401

TRAINER = str(Path(__file__).with_name("parallel_trainer.py"))
binds = pytest.mark.skipif(torch.__version__ < "2.16", reason="a CPU group cannot be bound")


def rehearse_and_run(ranks, sizes, options=""):
    """Returns the findings, each rank's outcome in a job with other cache folders, and its log."""
    options = f"--json --world-size {ranks} --jobs 2 -o job.zip {options}"
    done = warm(options, *sizes, command=[sys.executable, TRAINER])
    assert done.returncode == 0, done.stderr
    names = "PRESHAPE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
    variables = {name: os.path.abspath(f"elsewhere/{name}") for name in names}
    job = subprocess.run(
        [sys.executable, *TORCHRUN.split(), str(ranks), TRAINER, *sizes],
        env=os.environ | variables | {"PRESHAPE": "1", "PRESHAPE_BUNDLE": "job.zip"},
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    outcomes = [json.loads(Path(f"outcome{rank}").read_text()) for rank in range(ranks)]
    return json.loads(done.stdout), outcomes, job.stderr


@binds
@pytest.mark.parametrize(
    ("ranks", "sizes"),
    [(4, "11"), pytest.param(8, "21", marks=slow), pytest.param(4, "12", marks=slow)],
    ids=["replicas", "tensor-parallel replicas", "experts"],
)
def test_every_rank_of_a_job_with_a_bound_group_hits(ranks, sizes):
    findings, outcomes, log = rehearse_and_run(ranks, sizes)
    assert sorted(stage["rank"] for stage in findings["stages"]) == list(range(ranks))
    assert [(each["hit"], each["miss"], each["bypass"]) for each in outcomes] == [(2, 0, 0)] * ranks
    assert not outcomes[0]["group"].isdigit(), "the job's groups were not split"
    assert log.count("the bundle") == log.count("the bundle job.zip; 2 of its 2 compiles hit") == 1
    assert ["routing" in miss["reason"] for miss in findings["misses"]] == [True] * (sizes == "12")
    assert not findings["warnings"] and not findings["diverted"]


@binds
@slow
def test_the_findings_name_the_ranks_that_miss():
    findings, outcomes, log = rehearse_and_run(4, "11", "--replicas 1")
    (miss,) = findings["misses"]
    assert miss["ranks"] == [rank for rank in range(4) if outcomes[rank]["miss"]] == [2, 3]
    assert "--replicas" in miss["reason"]
    assert "rank 3 used the bundle job.zip; 0 of its 2 compiles hit" in log


def groups_of_a_gpu_job():
    """SIMULATED: PyTorch is told that there are GPUs, and nothing uses one."""
    from preshape._warm import fake_group

    cuda = torch.device("cuda")
    torch.accelerator.is_available = torch.cuda.is_available = lambda: True
    torch.accelerator.current_accelerator = torch._C._get_accelerator = lambda *_, **__: cuda
    torch.accelerator.device_count = torch.cuda.device_count = lambda: 8
    torch.cuda.is_initialized = lambda: True
    fake_group.current = mock.Mock()
    fake_group.install()
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    groups = init_device_mesh("cuda", (2, 4)).get_all_groups()
    return [(each.group_name.isdigit(), dist.get_process_group_ranks(each)) for each in groups]


def test_a_fake_group_that_is_bound_to_a_gpu_is_split_as_nccl_would_be():
    (groups,) = values(run(1, groups_of_a_gpu_job, backend="", WORLD_SIZE=8))
    assert groups == [(False, [0, 4]), (False, [0, 1, 2, 3])]


def tune(patched):
    """Pickles an autotuner before it has a result, as Inductor does, and then saves the result."""
    from preshape._warm.autotuning import make_paths_relative
    from torch._inductor.runtime import triton_heuristics as tuning

    if patched:
        make_paths_relative()
    configs = [tuning.Config({"XBLOCK": size}) for size in (64, 128)]
    filename = os.path.join(os.environ["TORCHINDUCTOR_CACHE_DIR"], "ab", "kernel.py")
    cache = tuning.check_autotune_cache(configs, filename, {})[1]
    tuner = object.__new__(tuning.CachingAutotuner)  # Its constructor needs a GPU.
    vars(tuner).update(filename=filename, save_cache_hook=cache.save, launchers=[], configs=configs)
    pickled = pickle.dumps(tuner)
    cache.save(configs[1], 1)
    return pickled


def look_up(pickled):
    from torch._inductor.runtime import triton_heuristics as tuning

    tuning.get_caching_autotuner_plugins = lambda _: []
    tuner = pickle.loads(pickled)
    best = tuning.check_autotune_cache(tuner.configs, tuner.filename, {})[0]
    tuner.save_cache_hook(best[0], 1)
    return [config.kwargs["XBLOCK"] for config in best]


@pytest.mark.parametrize("patched", [False, True], ids=["stock", "rehearsed"])
def test_autotuning_results_are_found_after_the_cache_has_moved(patched, tmp_path):
    pytest.importorskip("triton")
    old, new = tmp_path / "old", tmp_path / "new"
    (pickled,) = values(run(1, tune, patched, backend="", TORCHINDUCTOR_CACHE_DIR=old))
    old.rename(new)
    (candidates,) = values(run(1, look_up, pickled, backend="", TORCHINDUCTOR_CACHE_DIR=new))
    assert (candidates, old.exists()) == (([128], False) if patched else ([64, 128], True))
