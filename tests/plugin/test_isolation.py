"""Nothing that a trace does reaches the trainer."""

import ctypes
import multiprocessing
import os
import socket
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import preshape
import pytest
import torch
import torch.distributed as dist
from preshape._live.arguments import Arguments
from preshape._live.child import Child
from preshape._live.trace import Request, trace
from preshape._nesting import Structure
from preshape._tensors import TensorType
from torch._subclasses.fake_tensor import is_fake

from tests.plugin.ranks import launch, logs, run, values
from tests.plugin.trainer import WIDTH, Layer, Trainer, data, layers, stage_of


def only_when_traced(action, layer, x):
    if is_fake(x):
        action()
    return layer.map(x).sin()


def train(action):
    """Priming needs the first stage's trace, so the step waits for it."""
    preshape.enable(prime=1)
    trainer = Trainer(layers(partial(only_when_traced, action), None), reference=False)
    trainer.reference = [Layer(), Layer()]
    for twin, module in zip(trainer.reference, trainer.modules, strict=True):
        twin.load_state_dict(module.state_dict())
    trainer.step(data())
    trainer.step(data())
    return trainer.counts


def meddles(folder):
    """Each attempt either fails or stays within the child."""
    folder = folder / str(dist.get_rank())
    folder.mkdir()
    (folder / "data").write_text("abcdef")
    reader, writer = os.open(folder / "data", os.O_RDONLY), open(folder / "log", "w")  # noqa: SIM115
    ours, theirs = socket.socketpair()
    server = socket.create_server(("127.0.0.1", 0))
    shared = multiprocessing.RawValue("q", 5)
    attempts = [
        partial(os.read, reader, 3),
        partial(print, "traced", file=writer, flush=True),
        partial(os.write, 2, b"traced\n"),
        partial(theirs.send, b"traced"),
        partial(socket.create_connection, server.getsockname()),
        partial((folder / "data").write_text, ""),
        partial((folder / "data").unlink),
        partial((folder / "new").mkdir),
        partial(torch.save, 1, folder / "saved"),
        partial(subprocess.run, ["touch", folder / "touched"]),
        partial(setattr, shared, "value", 6),
    ]

    def attempt_all():
        for attempt in attempts:
            try:  # noqa: SIM105
                attempt()
            except (OSError, RuntimeError):
                pass

    counts = train(attempt_all)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        "data": "abcdef",
        "log": "",
    }
    assert (os.read(reader, 3), shared.value) == (b"abc", 5)
    for quiet in (partial(ours.recv, 1), server.accept):
        ours.setblocking(False)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            quiet()
    return counts


def test_a_trace_reaches_no_file_socket_or_shared_memory_and_prints_nothing(tmp_path):
    outcomes = run(2, meddles, tmp_path)
    assert outcomes[0].value["traces"] == 1 and "traced" not in logs(outcomes)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (partial(train, partial(ctypes.string_at, 0)), "ended with Segmentation fault"),
        (partial(train, partial(os._exit, 3)), "ended with status 3"),
    ],
)
def test_a_stage_that_ends_its_child_costs_one_trace_and_that_is_cached(job, cause):
    outcomes = run(2, job, PRESHAPE_LOG="info")
    assert [outcome.value["extra_forwards"] for outcome in outcomes] == [1, 1]
    assert cause in logs(outcomes)
    assert values(run(2, job))[0]["traces"] == 0


def spin():
    while True:
        pass


def endless(limit):
    from preshape._live import child

    child._LIMIT_SECONDS = limit
    return train(spin)


def test_a_trace_has_a_time_limit():
    assert "its trace took more than 1 s" in logs(run(2, endless, 1))


def killed_while_tracing(path):
    preshape.enable()
    trainer = Trainer(layers(partial(only_when_traced, spin), None))
    for length in (5, 7, 9, 7):
        trainer.step(data(8, length))
    if dist.get_rank() == 0:
        tracer = preshape.attach(trainer.schedule)._runner._pipeline.states[0].tracer
        path.write_text(str(tracer._child._pid))
        os._exit(1)


def test_steps_go_on_beside_a_slow_trace_which_ends_with_the_trainer(tmp_path):
    assert not launch(2, killed_while_tracing, tmp_path / "pid", timeout=3600)[1].error
    status, deadline = Path(f"/proc/{(tmp_path / 'pid').read_text()}/status"), time.monotonic() + 20
    while status.exists() and "zombie" not in status.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def sized_by_all(read, layer, x):
    length = torch.tensor([2])
    dist.all_reduce(length)
    return layer.map(x)[:, : read(length)]


def traced(function, device="cpu", **attributes):
    stage = stage_of(Layer(function, **attributes).to(device), device)
    received = TensorType((2, 9, WIDTH), torch.float32, True)
    request = Request([received], Structure(), Arguments((), {}), [[]])
    return Child(partial(trace, stage, request)).result(100)


def collectives():
    readers = (int, torch.Tensor.item, lambda t: t.tolist()[0], lambda t: int(t.numpy()[0]))
    return [traced(partial(sized_by_all, read)) for read in readers]


def test_the_result_of_a_collective_is_unknown_and_never_the_local_value():
    assert all("failure" in findings for findings in run(1, collectives)[0].value)


def on_a_device():
    table = torch.ones(WIDTH, device="meta")

    def forward(layer, x):
        x = layer.map(x.to("meta")) * table[:] + torch.ones(WIDTH, device="meta")
        assert x.device.type == layer.map.weight.device.type == "cpu"
        return x[:, 1:]

    return traced(forward, "meta")


def test_a_stage_on_a_device_is_traced_on_cpu_stand_ins():
    """The meta device stands in for a GPU."""
    assert run(1, on_a_device)[0].value["outputs"][0]["shape"] == [2, 8, WIDTH]


def first_to_ask_for_a_temporary_folder():
    tempfile.tempdir = None
    return Child(tempfile.gettempdir).result(60), tempfile.tempdir


def test_a_trace_can_name_the_temporary_folder_without_writing_there(tmp_path):
    outcomes = run(1, first_to_ask_for_a_temporary_folder, backend=None, TMPDIR=tmp_path)
    assert values(outcomes) == [(str(tmp_path), None)]
