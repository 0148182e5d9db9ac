"""The paths that a GPU job takes, with the default settings.

Each test runs on NCCL, where ranks share a GPU if there are too few; on the STAND-INS for both; and
on Gloo, which is what the GPU kit runs on a host with no GPU.
"""

from importlib.util import find_spec

import preshape
import pytest
import torch
import torch.distributed as dist

from tests import stand_in
from tests.plugin.ranks import launch, logs, run, values
from tests.plugin.trainer import Layer, Trainer, boundaries, data, layers, own_device, records

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
NCCL = pytest.param("nccl", marks=GPU)
STAND_IN = pytest.param(stand_in.NAME, marks=pytest.mark.stand_in)
GLOO = pytest.param("gloo", marks=pytest.mark.without_gpu)
everywhere = pytest.mark.parametrize("backend", [NCCL, STAND_IN, GLOO])
SCHEDULES = [("GPipe", 1), ("1F1B", 1), ("Interleaved1F1B", 2), ("ZBVZeroBubble", 2)]


def changing_shapes(schedule, stages):
    preshape.enable()
    trainer = Trainer(layers(*[None] * stages), schedule, device=own_device())
    trainer.step(data())
    connecting = trainer.counts["extra_messages"]
    trainer.step(data(12, 9))
    trainer.step(data(8, 3))
    assert trainer.counts["extra_messages"] == connecting
    return trainer.counts["extra_forwards"]


@everywhere
@pytest.mark.parametrize(("schedule", "each"), SCHEDULES)
def test_each_stage_is_primed_once_and_trains_with_changing_shapes(backend, schedule, each):
    outcomes = run(2, changing_shapes, schedule, 2 * each, backend=backend)
    assert values(outcomes) == [0 if backend == "gloo" else each] * 2


def first_rows(layer, x):
    return layer.map(x).repeat(1, 2, 1)[:, : int(x[0, 0, 0])]


def sizes_from_values(schedule, stages):
    preshape.enable()
    modules = layers(first_rows, *[None] * (stages - 2), lambda layer, x: layer.map(x).sum(1))
    trainer = Trainer(modules, schedule, device=own_device())
    for lengths in ([4] * 4, [4, 2, 4, 3], [9, 1, 10, 4]):
        inputs = data()
        inputs[:, 0, 0] = torch.tensor(lengths).repeat_interleave(2)
        trainer.step(inputs)


@everywhere
@pytest.mark.parametrize(("schedule", "each"), SCHEDULES[1:])
def test_wrong_forecasts_are_corrected(backend, schedule, each, tmp_path):
    run(2, sizes_from_values, schedule, 2 * each, backend=backend, PRESHAPE_REPORT=tmp_path)
    assert all(boundaries(tmp_path, "corrections")[1:])


def raw_triton():
    from tests.plugin.triton_kernel import doubled

    preshape.enable()
    trainer = Trainer(layers(lambda layer, x: layer.map(doubled(x)), None), device=own_device())
    for length in (5, 7, 9, 11):
        trainer.step(data(8, length))


@pytest.mark.parametrize("backend", [NCCL, GLOO])
def test_a_raw_triton_stage_is_learnt(backend, tmp_path):
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    variables = {"PRESHAPE_REPORT": tmp_path, "TRITON_INTERPRET": int(backend == "gloo")}
    run(2, raw_triton, backend=backend, **variables)
    assert boundaries(tmp_path, "state")[::3] == ["unknown", "learnt"]


def compiled():
    def wrap(module):
        return torch.compile(module, backend="inductor" if device.type == "cuda" else "aot_eager")

    preshape.enable()
    device = own_device()
    trainer = Trainer(layers(None, None), device=device, wrap=wrap)
    for length in (5, 7, 11, 13):
        trainer.step(data(8, length))


@everywhere
def test_a_compiled_stage_stops_compiling_while_lengths_change(backend, tmp_path):
    run(2, compiled, backend=backend, timeout=240, PRESHAPE_REPORT=tmp_path)
    for rank in (0, 1):
        steps = records(tmp_path, rank)
        assert [step["compiles"] > 0 for step in steps] == [True, True, False, False]
        primed = ["prime" in [span["phase"] for span in step["spans"]] for step in steps]
        assert primed == [True, False, False, False]


def capture(device, function):
    """Returns what replays it. Off a GPU nothing can, so the function just runs."""
    if device.type == "cuda":
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # NCCL's watchdog asks about events on a thread of its own.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            function()
        return graph.replay
    with stand_in.capture() if device.type == stand_in.NAME else torch.enable_grad():
        function()
    return lambda: None


def trimmed(layer, x):
    return layer.map(x)[:, : layer.kept]


def in_a_graph(kept=5, capturing=(0, 1)):
    preshape.enable()
    device = own_device()
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default one cannot be captured.
    trainer = Trainer([Layer(trimmed, kept=5), Layer()], device=device)
    inputs, target = data().to(device), torch.randn(8).to(device)
    expected = [trainer.step(inputs, target=target) for _ in range(2)][-1]
    trainer.modules[0].kept, losses = kept, []

    def step():
        losses.extend(trainer.run(inputs, target=target))

    replay = capture(device if dist.get_rank() in capturing else torch.device("cpu"), step)
    for _ in range(3):
        replay()
    assert [loss.item() for loss in losses] == pytest.approx(expected)
    for module in trainer.modules + trainer.reference:
        module.zero_grad()
    trainer.step(data(8, 4))


@everywhere
def test_a_step_in_a_cuda_graph_and_an_eager_one_after_it(backend, tmp_path):
    run(2, in_a_graph, backend=backend, PRESHAPE_REPORT=tmp_path)
    assert [step["step"] for step in records(tmp_path, 1)] == [1, 2, 3, 4]


@pytest.mark.parametrize("backend", [STAND_IN])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3,), "boundary 0 was forecast wrongly, and a step in a CUDA graph cannot be corrected"),
        ((5, [0]), "in a CUDA graph, but rank 1 runs a training step"),
    ],
)
def test_what_a_replay_could_not_do_is_refused(backend, arguments, message):
    outcomes = launch(2, in_a_graph, *arguments, backend=backend, timeout=5)
    assert all(message in outcome.error for outcome in outcomes), logs(outcomes)
