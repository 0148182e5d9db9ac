"""A job is told of a pipeline that preshape has no host for. The trainers here are MOCKS."""

import importlib
import sys

import preshape
import pytest
from preshape import _autoload

from tests.plugin.ranks import launch

ENGINE = "class PipelineEngine:\n    def _exec_schedule(self, step):\n        return step + 1\n"
SCHEDULES = "def forward_backward_pipelining_without_interleaving(step):\n    return step + 1\n"
MOCKS = {
    "deepspeed.runtime.pipe.engine": (ENGINE, "no support for DeepSpeed's pipeline"),
    "megatron.core.pipeline_parallel.schedules": (SCHEDULES, "cannot be hosted"),
}


def take_steps(folder, name, count, disables=False):
    sys.path.insert(0, str(folder))
    _autoload.autoload()
    module = importlib.import_module(name)
    if disables:
        preshape.disable()
    if hasattr(module, "PipelineEngine"):
        return list(map(module.PipelineEngine()._exec_schedule, range(count)))
    return list(map(module.forward_backward_pipelining_without_interleaving, range(count)))


@pytest.mark.parametrize("name", MOCKS)
def test_the_job_is_told_once_when_the_pipeline_runs(name, tmp_path):
    (source, reason), path = MOCKS[name], tmp_path / f"{name.replace('.', '/')}.py"
    path.parent.mkdir(parents=True)
    path.write_text(source)
    (tmp_path / name.partition(".")[0] / "__init__.py").touch()

    def job(*args, **variables):
        return launch(1, take_steps, tmp_path, name, *args, backend="", **variables)[0]

    told = job(2, PRESHAPE=1)
    assert told.value == [1, 2] and told.log.count(reason) == 1
    assert reason in (error := job(1, PRESHAPE=1, PRESHAPE_STRICT=1).error)
    assert "PRESHAPE_STRICT is set" in error
    assert job(1, PRESHAPE="shadow", PRESHAPE_STRICT=1).value == [1]
    for quiet in (job(0, PRESHAPE=1), job(1, PRESHAPE="off"), job(1, True, PRESHAPE=1)):
        assert not quiet.error and "preshape" not in quiet.log
