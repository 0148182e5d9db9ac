"""A trainer for tests, which checks every step against the same stages in one process."""

import copy
import ctypes
import json
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from preshape._core.tracer import Tracer
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleMulti, get_schedule_class
from torch.utils._pytree import tree_leaves

WIDTH = 8

one_microbatch = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="PyTorch's schedules need a microbatch for each stage"
)


class Layer(nn.Module):
    """A linear map, and optionally a function of (layer, *inputs) to run instead of it."""

    def __init__(self, function=None, **attributes):
        super().__init__()
        self.map = nn.Linear(WIDTH, WIDTH)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        if self.function is None:
            return self.map(args[0]).sin()
        return self.function(self, *args, **kwargs)


def layers(*functions):
    return [item if isinstance(item, nn.Module) else Layer(item) for item in functions]


def data(rows=8, length=5):
    return torch.randn(rows, length, WIDTH)


def own_device():
    """The one that the process group serves."""
    if (backend := dist.get_backend()) == "nccl":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if backend == "gloo" else torch.device(backend, 0)


def loss_of(output, target):
    return (output.float().flatten(1).square().mean(1) - target).square().mean()


def as_tuple(value):
    return tuple(value) if type(value) in (tuple, list) else (value,)


class Trainer:
    """Counts what a step does beyond the work that one process shows to be necessary."""

    def __init__(self, modules, schedule="1F1B", microbatches=4, group=None, **options):
        self.group, self.microbatches = group, microbatches
        self.loss = options.pop("loss", loss_of)
        self.scale = options.pop("scale_grads", False)
        self.device = torch.device(options.pop("device", "cpu"))
        self.tolerance = options.pop("tolerance", {"rtol": 1e-4, "atol": 1e-6})
        wrap = options.pop("wrap", lambda module: module)
        size, count = dist.get_world_size(group), len(modules)
        folded = schedule in ("ZBVZeroBubble", "DualPipeV")
        self.owners = [min(i, count - 1 - i) if folded else i % size for i in range(count)]
        self.owners = options.pop("owners", self.owners)
        self.mine = [i for i in range(count) if self.owners[i] == dist.get_rank(group)]
        self.modules = [module.to(self.device) for module in modules]
        self.reference = options.pop("reference", True) and copy.deepcopy(self.modules)
        self.counts = {"extra_messages": 0, "extra_forwards": 0, "traces": 0}
        self.stages = [
            PipelineStage(wrap(self.modules[i]), i, count, self.device, group=group, **options)
            for i in self.mine
        ]
        # Priming cannot see into this, and so does not take it for state outside the stage.
        self.forwards = ctypes.c_long()
        for i in self.mine:
            self.modules[i].register_forward_pre_hook(_counter(self.forwards))
        kind = get_schedule_class(schedule)
        stages = self.stages if issubclass(kind, PipelineScheduleMulti) else self.stages[0]
        self.schedule = kind(stages, microbatches, loss_fn=self.loss, scale_grads=self.scale)

    def step(self, inputs, train=True, target=None, context=nullcontext, **kwargs):
        inputs = inputs.to(self.device)
        target = torch.randn(len(inputs)).to(self.device) if target is None else target
        losses = self.run(inputs, train, target, context, **kwargs)
        with context(), torch.set_grad_enabled(train):
            expected = self.run_reference(inputs, target, kwargs)
        if len(self.modules) - 1 in self.mine:
            torch.testing.assert_close(losses, expected, **self.tolerance)
        for i in self.mine:
            torch.testing.assert_close(
                state_of(self.modules[i]), state_of(self.reference[i]), **self.tolerance
            )
        return [loss.item() for loss in losses]

    def run(self, inputs, train=True, target=None, context=nullcontext, **kwargs):
        losses = []
        args = (inputs,) if 0 in self.mine else ()
        if len(self.modules) - 1 in self.mine:
            kwargs |= {"target": torch.zeros(len(inputs)) if target is None else target}
            kwargs |= {"losses": losses}
        methods = {name: self._counted(name) for name in ("send", "recv", "allreduce")}
        counting = mock.patch.multiple(dist.ProcessGroup, **methods)
        with counting, self._counting_traces(), context(), torch.set_grad_enabled(train):
            (self.schedule.step if train else self.schedule.eval)(*args, **kwargs)
        self.counts["extra_forwards"] += self.forwards.value - self.microbatches * len(self.mine)
        self.forwards.value = 0
        return [loss.detach() for loss in losses]

    @contextmanager
    def _counting_traces(self):
        start = Tracer.start

        traced = []
        with mock.patch.object(Tracer, "start", lambda *args: traced.append(start(*args))):
            yield
        self.counts["traces"] += len(traced)

    def _counted(self, name):
        method = getattr(dist.ProcessGroup, name)

        def count(group, *args, **kwargs):
            self.counts["extra_messages"] += group is (self.group or dist.group.WORLD)
            return method(group, *args, **kwargs)

        return count

    def run_reference(self, inputs, target, kwargs):
        def part(value, index):
            is_tensor = isinstance(value, torch.Tensor)
            return value.tensor_split(self.microbatches)[index] if is_tensor else value

        losses = []
        for index in range(self.microbatches):
            value = part(inputs, index)
            for i, module in enumerate(self.reference):
                if i and (i in self.mine) != (i - 1 in self.mine):
                    tensors = [t for t in tree_leaves(value) if isinstance(t, torch.Tensor)]
                    needed = sum(1 + tensor.requires_grad for tensor in tensors if tensor.numel())
                    self.counts["extra_messages"] -= needed
                value = module(*as_tuple(value), **{k: part(v, index) for k, v in kwargs.items()})
            loss = self.loss(value, part(target, index))
            if torch.is_grad_enabled():
                loss.backward()
            losses.append(loss.detach())
        if self.scale and torch.is_grad_enabled():
            for parameter in {p for module in self.reference for p in module.parameters()}:
                if parameter.grad is not None:
                    parameter.grad /= self.microbatches
        return losses


def _counter(forwards):
    def count(_module, _args):
        forwards.value += 1

    return torch.compiler.disable(count)


def stage_of(module, device="cpu"):
    """As much of _core/host.py's Stage as a trace needs."""
    run = lambda module, args, kwargs: module(*args, **kwargs)  # noqa: E731
    return SimpleNamespace(index=1, module=module, device=torch.device(device), run=run)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def state_of(module):
    gradients = [
        torch.zeros(p.shape, dtype=p.dtype, device=p.device) if p.grad is None else whole(p.grad)
        for p in module.parameters()
    ]
    return [*gradients, *module.buffers()]


def assert_no_round(outcomes):
    for outcome in outcomes:
        assert outcome.value["extra_messages"] == 0, outcome.log
        assert outcome.value["extra_forwards"] == 0, outcome.log


def records(folder, rank):
    return [json.loads(line) for line in (folder / f"rank{rank}.jsonl").read_text().splitlines()]


def boundaries(folder, field, rank=0):
    """A field of the rank's first boundary, for each step that it has reported."""
    return [record["boundaries"][0][field] for record in records(folder, rank)]


def traces(outcomes):
    return [outcome.value["traces"] for outcome in outcomes]
