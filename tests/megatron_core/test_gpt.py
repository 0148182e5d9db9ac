"""Megatron's real GPTModel gives stock's results bit for bit. On a CPU it runs under CPU SHIMS."""

from functools import partial

import pytest

from tests.megatron_core import gpt
from tests.megatron_core.gpt import EXPERTS, OVERLAP, Job
from tests.plugin.ranks import logs, run, values

FLUSH = OVERLAP | {"overlap_p2p_comm_warmup_flush": True}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
REDUCING = {"overlap_grad_reduce": True}
FOUR, BY_TENSOR, BY_DATA = {"stages": 4}, {"stages": 2, "tensor": 2}, {"stages": 2}
quick = partial(pytest.param, marks=pytest.mark.quick)
CASES = {
    "4 stages": (FOUR, Job(config=RECOMPUTE)),
    "4 stages, experts": (FOUR, Job(config=EXPERTS, microbatches=2)),
    "4 stages, interleaved": (FOUR, Job(2, 8)),
    "4 stages, interleaved, unbatched": (FOUR, Job(2, 8, config={"batch_p2p_comm": False})),
    "4 stages, overlap, experts": (FOUR, Job(2, 8, config=OVERLAP | EXPERTS)),
    "2 stages by 2 tensor": (BY_TENSOR, Job()),
    "2 stages by 2 tensor, overlap": (BY_TENSOR, Job(3, config=OVERLAP)),
    "2 stages by 2 data": (BY_DATA, Job(ddp=REDUCING)),
    "2 stages by 2 data, overlap, experts": (
        BY_DATA,
        Job(2, config=OVERLAP | EXPERTS, ddp=REDUCING),
    ),
    "2 stages by 2 expert": (BY_DATA | {"experts": 2}, Job(config=EXPERTS)),
}
QUICK = ("2 stages by 2 tensor", "4 stages, overlap, experts")


def in_every_state(layout, job):
    gpt.set_up(**layout)
    train = partial(gpt.observed, partial(gpt.train, job))
    runs = {"stock": train(), "cold": train(cache_dir=gpt.cache("a"))}
    runs["warm"] = train(cache_dir=gpt.cache("a"))
    runs["primed"] = train(cache_dir=gpt.cache("b"), prime=1)
    gpt.Repeating.factor = 2
    runs["longer"], runs["stale"] = train(), train(cache_dir=gpt.cache("a"))
    return runs


def check(layout, job, backend="gloo"):
    outcomes = run(4, in_every_state, layout, job, timeout=200, backend=backend)
    assert "warning" not in logs(outcomes).replace("Warning", "").replace("warnings.", "")
    ranks = values(outcomes)
    for runs in ranks:
        assert runs["stock"].calls["shapes"] == runs["stock"].calls["tensors"] > 0
        for name in ("cold", "warm", "primed", "stale"):
            assert runs[name].results == runs["longer" if name == "stale" else "stock"].results, (
                name
            )
            assert runs[name].calls["shapes"] == 0
        for name in ("cold", "warm"):
            assert runs[name].calls["forwards"] == runs["stock"].calls["forwards"]
            assert runs[name].total("corrections") == 0
            # By the third step every formula has been learnt.
            assert runs[name].total("headers", step=2) == 0
        # Each stage is primed once for training, and once for evaluation.
        assert runs["primed"].calls["forwards"] == runs["stock"].calls["forwards"] + 2 * job.chunks
        assert runs["warm"].total("headers", step=0) <= job.chunks
        assert (
            runs["stale"].total("headers", step=2)
            == runs["stale"].total("corrections", step=2)
            == 0
        )
    first, last = ranks[0], ranks[-1]
    assert (first["cold"].report[0]["cache"], first["warm"].report[0]["cache"]) == ("miss", "hit")
    assert first["stale"].total("corrections", step=0) > 0
    assert len(last["stock"].results["losses"]) == len(job.steps) * job.microbatches
    assert bool(last["stock"].results["routers"]) == ("num_moe_experts" in job.config)


@pytest.mark.parametrize("name", [quick(name) if name in QUICK else name for name in CASES])
def test_cold_warm_stale_and_primed_runs_equal_stock(name):
    check(*CASES[name])
