import os

import preshape
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.plugin.ranks import launch, logs, run, values
from tests.plugin.test_tracing import KINDS
from tests.plugin.trainer import WIDTH, Layer, Trainer, data, layers


def with_state(prime):
    preshape.enable(strict=True, prime=prime)
    trainer = Trainer(layers(KINDS["state"]()[0], KINDS["state"]()[0]))
    stepped = []
    for modules in (trainer.modules, trainer.reference):
        for parameter in (p for module in modules for p in module.parameters()):
            parameter.grad = torch.ones_like(parameter)
    module = trainer.stages[0].submod
    module.map.weight.register_post_accumulate_grad_hook(stepped.append)
    trainer.step(data(), train=False)
    trainer.step(data())
    trainer.step(data(8, 7))
    assert len(stepped) == 8
    return trainer.counts["extra_forwards"]


def test_priming_runs_once_for_each_mode_and_leaves_no_trace():
    assert values(run(2, with_state, 1)) == [2, 2]


def test_auto_leaves_eager_cpu_stages_alone():
    assert values(run(2, with_state, "auto")) == [0, 0]


def compiled():
    from preshape._core.priming.run import PrimeRun

    graphs, primed = [], []

    def note(graph, _inputs):
        graphs.append(graph)
        return graph

    def compile_module(module):
        from torch._dynamo.backends.common import aot_autograd

        return torch.compile(module, backend=aot_autograd(fw_compiler=note, bw_compiler=note))

    preshape.enable(strict=True)
    finish = PrimeRun.finish
    PrimeRun.finish = lambda *args: (finish(*args), primed.append(len(graphs)))
    trainer = Trainer(layers(None, None), wrap=compile_module)
    for _ in range(2):
        trainer.step(data(8, 6)[:, :-1])
    return primed, len(graphs)


def test_a_compiled_stage_is_primed_and_the_step_compiles_nothing_more():
    assert values(run(2, compiled)) == [([2], 2)] * 2


def with_indices(sample):
    second = Layer(lambda s, x, ids: s.map(x) + s.table(ids - 1), table=nn.Embedding(WIDTH, WIDTH))
    trainer = Trainer(layers(lambda s, x: (s.map(x), x.argmax(-1) + 1), second))
    inputs = sample and (torch.zeros(2, 5, WIDTH), torch.ones(sample, dtype=torch.int64))
    preshape.attach(trainer.schedule, prime_inputs=inputs)
    trainer.step(data())
    return trainer.counts["extra_forwards"]


def test_a_stage_that_receives_integers_takes_them_from_a_sample_or_the_stage_before():
    for sample in (None, (2, 5)):
        outcomes = run(2, with_indices, sample, PRESHAPE_PRIME=1)
        assert values(outcomes) == [1, 1] and "could not be primed" not in logs(outcomes)
    for outcome in launch(2, with_indices, (2, 6), PRESHAPE_PRIME=1):
        assert "prime_inputs has float32 [2, 5, 8], int64 [2, 6]" in outcome.error


def with_an_image_in_some_microbatches():
    def forward(layer, x, image=None):
        return layer.map(x if image is None else x + image.mean())

    preshape.enable(prime=1)
    compiled = lambda module: module.map.compile(backend="eager") or module  # noqa: E731
    trainer = Trainer(layers(forward, forward), wrap=compiled)
    keywords = [{}, *({"image": torch.randn(rows, 3)} for rows in (7, 9, 11))]
    trainer.schedule._split_inputs = lambda *_: ([(data(2),)] * 4, keywords)
    assert len(trainer.run(data())) == 4 * dist.get_rank()


def test_microbatches_may_have_different_keywords():
    run(2, with_an_image_in_some_microbatches)


def connected(schedule, stages):
    from preshape._core import connect

    preshape.enable(strict=True)
    connect.is_needed = lambda _stage: True
    trainer = Trainer(layers(*[None] * stages), schedule, microbatches=6)
    trainer.step(data(12))
    first = trainer.counts["extra_messages"]
    trainer.step(data(12))
    assert trainer.counts["extra_messages"] == first > 0
    return dist.get_rank()


@pytest.mark.parametrize(
    ("schedule", "stages"), [("1F1B", 3), ("Interleaved1F1B", 6), ("ZBVZeroBubble", 6)]
)
def test_connection_set_up_completes_once_when_forced_on_gloo(schedule, stages):
    assert values(run(3, connected, schedule, stages)) == [0, 1, 2]


def after_the_boundary_has_moved(lazy):
    def second(layer, x):
        return layer.map(layer.narrow(x))

    preshape.enable(prime=1)
    widen = lambda layer, x: layer.map(x).repeat(1, 1, int(os.environ["COPIES"]))  # noqa: E731
    narrow = nn.LazyLinear(WIDTH) if lazy else nn.Linear(int(os.environ["COPIES"]) * WIDTH, WIDTH)
    trainer = Trainer([Layer(widen), Layer(second, narrow=narrow)], reference=False)
    trainer.run(data())
    return trainer.counts["extra_forwards"]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_stale_forecast_neither_sizes_a_lazy_module_nor_primes_a_stage_twice(lazy):
    for copies in (2, 1):
        outcomes = run(2, after_the_boundary_has_moved, lazy, COPIES=copies)
        assert values(outcomes) == [1, 1]
    assert ("could not be primed" in logs(outcomes)) != lazy
