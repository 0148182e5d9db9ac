"""Ranks with different caches, settings, plans and fates."""

import itertools
import json
import os
import signal
import time

import preshape
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.plugin.ranks import launch, logs, run, values
from tests.plugin.test_tracing import branches, filters, pools
from tests.plugin.trainer import Trainer, assert_no_round, data, layers, records, traces


def with_caches(folders):
    preshape.enable(cache_dir=folders[dist.get_rank()], strict=True)
    trainer = Trainer(layers(None, lambda s, x: s.map(x).repeat(1, 2, 1), None))
    trainer.step(data())
    return trainer.counts


def test_every_mix_of_hit_and_miss(tmp_path):
    run(3, with_caches, [tmp_path / "warm"] * 3)
    for number, misses in enumerate(itertools.product([0, 1], repeat=2)):
        folders = [tmp_path / (f"cold{number}" if miss else "warm") for miss in (*misses, 1)]
        outcomes = run(3, with_caches, folders)
        assert_no_round(outcomes)
        assert traces(outcomes) == [*misses, 0]


def several():
    preshape.enable(strict=True)
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    pair = groups[dist.get_rank() // 2]
    store, counts = dist.distributed_c10d._get_default_store(), []
    for number in range(4):
        trainers = [Trainer(layers(None, None), group=pair), Trainer(layers(*[None] * 4), "GPipe")]
        inputs = [data(8, 3 + number), data(8, 9 + number)]
        for _ in range(3):
            trainers[0].step(inputs[dist.get_rank() // 2], target=torch.ones(8))
            trainers[1].step(inputs[0])
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
    return counts


def test_pipelines_and_schedules_share_a_store_whose_keys_do_not_pile_up():
    for counts in values(run(4, several)):
        assert len(set(counts)) == 1


def restarted():
    from preshape._core.links import Links

    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    heard = [Links(store, [0, 1, 2], rank, lambda: 30).exchange(rank)]
    dist.barrier()
    for absent in (0, 2):
        if rank != absent:
            with pytest.raises(preshape.Error, match=f"rank {absent} did not reach"):
                Links(store, [0, 1, 2], rank, lambda: 1)
        dist.barrier()
    return [*heard, Links(store, [0, 1, 2], rank, lambda: 30).exchange(-rank)]


def test_a_restart_ignores_what_earlier_attempts_left_in_the_store():
    assert values(run(3, restarted)) == [[[0, 1, 2], [0, -1, -2]]] * 3


def reads_environment(layer, x):
    return layer.map(x).repeat(1, int(os.environ["REPEATS"]), 1)


def hidden_change(steps=1):
    preshape.enable()
    trainer = Trainer(layers(reads_environment, reads_environment, None))
    for _ in range(steps):
        trainer.step(data())


@pytest.mark.parametrize("megabytes", ["256", "a cache that cannot be written"])
def test_a_change_that_the_key_cannot_see_is_corrected_once(tmp_path, megabytes):
    run(3, hidden_change, REPEATS=1)
    for _ in range(2):
        run(3, hidden_change, 2, REPEATS=2, PRESHAPE_REPORT=tmp_path, PRESHAPE_CACHE_MB=megabytes)
    corrections = [record["boundaries"][0]["corrections"] for record in records(tmp_path, 0)]
    assert corrections == [4, 0, 0 if megabytes == "256" else 4, 0]


def from_file(paths, lengths=(5,)):
    preshape.enable(plan=paths[dist.get_rank()])
    trainer = Trainer(layers(None, lambda s, x: s.map(x[:, 1:]), None))
    try:
        for length in lengths:
            trainer.step(data(8, length))
    finally:
        print("messages:", trainer.counts["extra_messages"], file=open(2, "w", closefd=False))  # noqa: SIM115
    return trainer.counts


@pytest.fixture
def plan(tmp_path):
    run(3, from_file, [None] * 3, (5, 6), PRESHAPE_SAVE_PLAN=tmp_path / "plan.json")
    return tmp_path / "plan.json"


def edit(path, **fields):
    plan = json.loads(path.read_text())
    plan["boundaries"][0][0].update(fields)
    edited = path.with_name("edited.json")
    edited.write_text(json.dumps(plan))
    return edited


def test_a_saved_plan_serves_other_lengths_with_no_trace(plan, tmp_path):
    outcomes = run(3, from_file, [plan] * 3, (9, 12), PRESHAPE_CACHE_DIR=tmp_path / "empty")
    assert_no_round(outcomes)
    assert traces(outcomes) == [0, 0, 0]
    for outcome in launch(3, from_file, [plan] * 3, (1,)):
        assert "preshape" in outcome.error and "arg0" in outcome.error


@pytest.mark.parametrize(
    "fields",
    [{"shape": [2, 8, 5]}, {"dtype": "float16"}, {"requires_grad": False, "gradient": False}],
)
def test_an_edited_plan_is_stopped_before_anything_is_sent(plan, fields):
    outcomes = launch(3, from_file, [edit(plan, **fields)] * 3)
    assert all("boundary 0 (stage 0 to stage 1)" in outcome.error for outcome in outcomes)
    assert "messages: 0" in outcomes[0].log


def test_a_plan_that_differs_or_is_missing_on_one_rank(plan):
    for path, cause in [
        (edit(plan, dtype="float16"), "rank 0 and rank 1 have different plans: boundary 0"),
        (None, "rank 0 has a plan, but rank 1 has none"),
        (plan.with_name("absent.json"), "absent.json"),
    ]:
        for outcome in launch(3, from_file, [plan, path, plan]):
            assert cause in outcome.error
            assert "messages: 0" in outcome.log


def out_of_step():
    preshape.enable()
    Trainer(layers(None, None)).step(data(), train=dist.get_rank() == 0)


def test_ranks_in_different_modes():
    for outcome in launch(2, out_of_step, timeout=5):
        assert "rank 0 runs a training step" in outcome.error


def fails_at(phase, how):
    from preshape._core import connect, machine, pipeline, tracer
    from preshape._core.priming.run import PrimeRun

    def fail(*_args, **_kwargs):
        os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else time.sleep(600)

    preshape.enable(prime=1)
    connect.is_needed = lambda _stage: True
    trainer = Trainer(layers(None, None, None))
    if dist.get_rank() == 1 and phase:
        owner, name = {
            "cache": (pipeline.StageKey, "take"),
            "capture": (tracer.Tracer, "start"),
            "agreement": (machine.Machine, "join"),
            "connect": (connect, "connect"),
            "prime": (PrimeRun, "forward"),
            "first transfer": (trainer.modules[1].map, "forward"),
        }[phase]
        original = getattr(owner, name)
        late = lambda x: original(x) if trainer.forwards.value < 2 else fail()  # noqa: E731
        setattr(owner, name, late if phase == "first transfer" else fail)
    trainer.step(data())


@pytest.mark.parametrize("how", ["killed", "stalled"])
@pytest.mark.parametrize(
    "phase", ["cache", "capture", "agreement", "connect", "prime", "first transfer"]
)
def test_a_lost_rank_is_named_and_a_rerun_is_clean(phase, how):
    outcomes = launch(3, fails_at, phase, how, timeout=3, stalled=[1])
    assert "rank 1" in outcomes[0].error and "rank 1" in outcomes[2].error, logs(outcomes)
    run(3, fails_at, None, how)


def checkpointed(folder, resume):
    preshape.enable(strict=True)
    trainer = Trainer(layers(None, None, None))
    state = {"preshape": preshape.attach(trainer.schedule)}
    if resume:
        dcp.load(state, checkpoint_id=folder)
    trainer.step(data(8, 9 if resume else 5))
    trainer.step(data(8, 6))
    if not resume:
        dcp.save(state, checkpoint_id=folder)
    return trainer.counts


def test_a_job_resumed_from_a_checkpoint_on_new_hosts_starts_warm(tmp_path):
    assert traces(run(3, checkpointed, tmp_path / "saved", False)) == [2, 2, 0]
    resumed = run(3, checkpointed, tmp_path / "saved", True, PRESHAPE_CACHE_DIR=tmp_path / "new")
    assert traces(resumed) == [0, 0, 0]


def supplied(length):
    preshape.enable()
    shapes = {"input_args": data(2, length), "output_args": data(2, length)}
    Trainer(layers(None, None), **shapes).step(data())


def test_shapes_that_the_trainer_supplies_are_checked():
    assert "[warning]" not in logs(run(2, supplied, 5))
    complaint = "the trainer declared float32 [2, 7, 8], but the stage returned float32 [2, 5, 8]"
    assert complaint in logs(run(2, supplied, 7))
    assert all(complaint in outcome.error for outcome in launch(2, supplied, 7, PRESHAPE_STRICT=1))


def test_shadow_runs_the_round_and_reports_whether_the_plan_agrees(tmp_path):
    variables = {"PRESHAPE": "shadow", "PRESHAPE_REPORT": tmp_path}
    assert "shadow: the plan agrees" in logs(run(3, hidden_change, REPEATS=1, **variables))
    assert "disagrees at boundary 0" in logs(run(3, hidden_change, REPEATS=2, **variables))
    run(3, hidden_change, REPEATS=2, PRESHAPE_REPORT=tmp_path)
    right, wrong, planned = records(tmp_path, 0)
    assert right["shadow"]["agrees"] and not wrong["shadow"]["agrees"]
    assert right["warmup_messages"] > 0 and right["probe_forwards"] == 1
    assert (planned["mode"], planned["warmup_messages"], planned["probe_forwards"]) == (
        "planned",
        0,
        0,
    )


def test_shadow_survives_a_plan_that_cannot_be_used(tmp_path):
    outcomes = run(3, from_file, [tmp_path / "absent.json"] * 3, (5, 5), PRESHAPE="shadow")
    assert "[warning] preshape: shadow: " in logs(outcomes)


def beyond_stock(function, lengths):
    preshape.enable()
    trainer = Trainer(layers(function, None, pools))
    for length in lengths:
        trainer.step(data(8, length))
    return trainer.counts["extra_forwards"]


@pytest.mark.parametrize(
    ("function", "lengths", "stock_runs"),
    [
        (None, (5, 9, 5, 3), [True, False, True, False]),
        (branches, (5, 9, 5), [True, False, True]),
        (filters, (40, 40), [False, False]),
    ],
)
def test_shadow_runs_the_steps_that_stock_cannot_and_says_so(
    tmp_path, function, lengths, stock_runs
):
    outcomes = run(3, beyond_stock, function, lengths, PRESHAPE="shadow", PRESHAPE_REPORT=tmp_path)
    assert logs(outcomes).count("stock PyTorch cannot run this step") == 1
    assert [not record["shadow"]["stock_obstacle"] for record in records(tmp_path, 1)] == stock_runs
    assert values(outcomes) == [int(any(stock_runs))] * 3


def test_measure_refuses_a_step_that_stock_would_misread():
    first, *_ = launch(3, beyond_stock, None, (5, 3), PRESHAPE="measure")
    assert "stock PyTorch cannot run this step" in first.error or "mismatch" in first.error


def outside_the_plan(path):
    preshape.enable(plan=path)
    trainer = Trainer(layers(None, lambda s, x: s.map(x[:, 1:]), None))
    with pytest.raises(preshape.Error, match="arg0"):
        trainer.run(data(8, 1))
    trainer.step(data(8, 9))


def test_every_rank_can_skip_a_batch_that_the_plan_refuses(plan):
    run(3, outside_the_plan, plan)
