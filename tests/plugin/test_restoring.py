"""What priming puts back, what it leaves as the probe would, and what it tells trainers."""

import collections
import ctypes
import threading
import time
import weakref

import numpy as np
import preshape
import pytest
import torch
import torch.distributed as dist
from preshape._core.priming import values as tensor_values
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.plugin.ranks import run, values
from tests.plugin.trainer import WIDTH, Layer, Trainer, data, layers

FIRST_CALLS = {
    "scaled": lambda weight: weight.data.mul_(0.5),
    "reordered": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "replaced": lambda weight: setattr(weight, "data", weight.data * 0.5),
}


def changed_once(how, cap):
    def forward(layer, x):
        if not layer.done:
            layer.done = True
            FIRST_CALLS[how](layer.table)
        return layer.map(x) * layer.table[:WIDTH]

    tensor_values._COPIED_BYTES = cap
    preshape.enable(prime=1)
    table = nn.Parameter(torch.randn(50_001), requires_grad=False)
    trainer = Trainer([Layer(forward, done=False, table=table), Layer()])
    trainer.step(data())
    return trainer.counts["extra_forwards"]


@pytest.mark.parametrize("cap", [1 << 20, 1 << 10])
@pytest.mark.parametrize("how", FIRST_CALLS)
def test_a_first_call_changes_a_weight_once_whether_or_not_it_could_be_copied(how, cap):
    assert values(run(2, changed_once, how, cap)) == [1, 1]


def read_only(folder):
    def mapped(name, *shape):
        np.save(path := folder / f"{name}{dist.get_rank()}.npy", torch.randn(shape).numpy())
        return torch.from_numpy(np.load(path, mmap_mode="r"))

    def forward(layer, x):
        layer.calls += 1
        return layer.map(x) * layer.table / layer.calls

    preshape.enable(prime=1)
    trainer = Trainer([Layer(forward, calls=0, table=mapped("table", WIDTH)), Layer()])
    trainer.step(mapped("batch", 8, 5, WIDTH))


def test_memory_that_has_not_changed_is_not_written(tmp_path):
    run(2, read_only, tmp_path)


def beside_a_loader():
    def forward(layer, x):
        time.sleep(0.05)
        return layer.map(x)

    def load():
        while not done.wait(0.002):
            queue.append(count.value)
            count.value += 1

    preshape.enable(prime=1)
    queue, done, count = collections.deque(), threading.Event(), ctypes.c_long()
    trainer = Trainer([Layer(forward, queue=queue) for _ in range(2)], reference=False)
    (thread := threading.Thread(target=load)).start()
    trainer.run(data())
    done.set()
    thread.join()
    assert list(queue) == list(range(count.value))
    return trainer.counts["extra_forwards"]


def test_the_work_of_another_thread_is_not_undone():
    assert values(run(2, beside_a_loader)) == [1, 1]


LOGGED = []


def synchronised_once():
    def forward(layer, x):
        if not layer.done:
            layer.done = True
            dist.all_reduce(torch.ones(1), group=mesh.get_group("dp"))
        if mesh.get_local_rank("dp") == 0:
            LOGGED.append(None)
        return layer.map(x)

    preshape.enable(prime=1)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    modules = [Layer(forward, done=False) for _ in range(2)]
    Trainer(modules, group=mesh.get_group("pp"), reference=False).run(data())
    return mesh.get_group("dp")._get_sequence_number_for_group()


def test_replicas_that_share_a_first_call_leave_its_flag_alike():
    assert len(set(values(run(4, synchronised_once, timeout=20)))) == 1


def undone_by_a_callback():
    def forward(layer, x):
        layer.calls += 1
        return layer.map(x) / layer.calls

    preshape.enable(prime=1)
    trainer = Trainer([Layer(forward, calls=0) for _ in range(2)])
    module = trainer.stages[0].submod
    undo = lambda: setattr(module, "calls", module.calls - 1)  # noqa: E731
    trainer.schedule.register_post_metadata_inference_cleanup(undo)
    trainer.step(data())


@pytest.mark.skipif(torch.__version__ < "2.15", reason="this PyTorch has no such callback")
def test_what_a_callback_undoes_is_undone_once():
    run(2, undone_by_a_callback)


def asks(how, compiled):
    """As NeMo Automodel does, it rewinds its images after the first call if a probe is coming."""

    def forward(layer, x):
        image, layer.cursor = layer.images[layer.cursor], layer.cursor + 1
        if layer.rewinds:
            layer.cursor, layer.rewinds = 0, False
        return layer.map(x + image)

    if how == "enable before":
        preshape.enable()
    first = Layer(forward, images=list(torch.randn(4, WIDTH)), cursor=0, rewinds=False)
    trainer, answers = Trainer(layers(first, None)), []
    if how != "enable before":
        preshape.attach(trainer.schedule) if how == "attach" else preshape.enable()
    if dist.get_rank() in compiled:
        trainer.stages[0].submod.map.compile(backend="eager")
    for number in range(3):
        if number == 2:
            trainer.schedule._stage_forward_initialized = False
        coming = not trainer.schedule._stage_forward_initialized
        trainer.modules[0].cursor = trainer.reference[0].cursor = 0
        trainer.modules[0].rewinds, trainer.counts["extra_forwards"] = coming, 0
        trainer.step(data())
        answers.append((coming, trainer.counts["extra_forwards"]))
    return answers


@pytest.mark.parametrize(
    ("how", "compiled"), [("enable before", []), ("enable after", [0]), ("attach", [1])]
)
def test_a_trainer_that_asks_about_the_probe_gets_what_it_was_told(how, compiled):
    assert values(run(2, asks, how, compiled)) == [[(True, 1), (False, 0), (True, 1)]] * 2


def test_with_priming_off_a_trainer_is_told_that_no_probe_is_coming():
    outcomes = run(2, asks, "enable before", [0, 1], PRESHAPE_PRIME=0)
    assert [answers[:2] for answers in values(outcomes)] == [[(False, 0)] * 2] * 2


def compiled(module):
    module.map.compile(backend="eager")
    return module


def asks_within_a_step():
    def forward(layer, x):
        if type(x) is torch.Tensor:
            answers.append(bool(trainer.schedule._stage_forward_initialized))
        return layer.map(x)

    preshape.enable()
    trainer, answers = Trainer(layers(forward, None), wrap=compiled, reference=False), []
    for _ in range(2):
        trainer.run(data())
    return answers


def test_within_a_step_the_flag_is_false_only_while_the_stage_is_primed():
    assert values(run(2, asks_within_a_step, timeout=20))[0] == [False] + [True] * 8


def counts_calls(logs):
    def forward(layer, x):
        layer.calls += 1
        return layer.map(x)

    def loss(output, _target):
        if logs:
            LOGGED.append(None)
        return output.sum()

    preshape.enable()
    modules = [Layer(forward, calls=0) for _ in range(3)]
    Trainer(modules, loss=loss, wrap=compiled, reference=False).run(data())
    return modules[dist.get_rank()].calls


def test_state_is_put_back_on_every_stage_or_on_none():
    assert values(run(3, counts_calls, False)) == [4] * 3
    probe_runs_the_loss = torch.__version__ >= "2.12"
    assert values(run(3, counts_calls, True)) == [4 + probe_runs_the_loss] * 3


SEEN = weakref.WeakSet()
# The halves of an initialisation that cannot be put back.
OTHER_HALVES = {
    "weak set": SEEN.add,
    "event": lambda layer: layer.event.set(),
    "freezing": lambda layer: layer.map.bias.requires_grad_(False),
    "NumPy's generator": lambda _: np.random.rand(),
    "global hook": lambda _: nn.modules.module.register_module_forward_hook(lambda *_: None),
    "module hook": lambda layer: layer.register_state_dict_pre_hook(print),
    "optimizer": lambda layer: layer.optimizer.add_param_group({"params": [torch.ones(1)]}),
}


def initialises():
    def forward(layer, x):
        if not layer.done:
            layer.done = True
            OTHER_HALVES[layer.other_half](layer)
            layer.times.value += 1
        return layer.map(x)

    preshape.enable()
    found = {}
    for name in OTHER_HALVES:
        layer = Layer(forward, done=False, other_half=name, times=ctypes.c_long())
        layer.event, layer.optimizer = threading.Event(), torch.optim.SGD(layer.parameters())
        Trainer([Layer(), layer], wrap=compiled, reference=False).run(data())
        found[name] = layer.times.value
    return found


def test_an_initialisation_with_a_half_outside_the_stage_happens_once():
    assert values(run(2, initialises))[1] == dict.fromkeys(OTHER_HALVES, 1)


def with_gradients_allocated():
    preshape.enable()
    trainer = Trainer(layers(None, None), wrap=compiled)
    parameters = list(trainer.stages[0].submod.parameters())
    for each in parameters:
        each.grad = torch.zeros_like(each)
    zero = lambda: [each.grad.zero_() for each in parameters]  # noqa: E731
    trainer.schedule.register_post_metadata_inference_cleanup(zero)
    trainer.step(data())


@pytest.mark.skipif(torch.__version__ < "2.15", reason="this PyTorch has no such callback")
def test_a_callback_finds_the_gradients_in_place():
    run(2, with_gradients_allocated)


def saves_after_an_evaluation():
    preshape.enable()
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    shard = lambda module: fully_shard(compiled(module), mesh=mesh["dp"])  # noqa: E731
    trainer = Trainer(layers(None, None), wrap=shard, reference=False)
    trainer.run(data())
    trainer.run(data(), train=False)
    return {type(each).__name__ for each in trainer.stages[0].submod.state_dict().values()}


def test_fsdp_keeps_the_hooks_that_it_adds_in_its_first_forward():
    assert values(run(2, saves_after_an_evaluation)) == [{"DTensor"}] * 2


def with_a_proxy():
    preshape.enable()
    trainer = Trainer(layers(None, None), wrap=compiled)
    trainer.stages[0].submod.config = weakref.proxy(config := collections.OrderedDict(a=1))
    trainer.step(data())
    return trainer.counts["extra_forwards"], len(config)


def test_state_that_cannot_be_examined_is_left_alone():
    assert values(run(2, with_a_proxy)) == [(1, 1)] * 2
