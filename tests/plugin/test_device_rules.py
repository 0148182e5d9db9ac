"""A trace runs on CPU stand-ins, but must follow the rules of the stage's device."""

import re
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import preshape
import pytest
import torch
import torch.nn.functional as F
from preshape._live.autocast import DeviceAutocast
from preshape._live.device_queries import ask_device
from preshape._live.fake_mode import ConstantsStayReal
from preshape._live.stand_ins import StandIns
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from tests import stand_in
from tests.plugin.ranks import run, values
from tests.plugin.test_devices import NCCL, STAND_IN
from tests.plugin.trainer import WIDTH, Trainer, boundaries, data, layers, own_device, records

on_devices = pytest.mark.parametrize("backend", [NCCL, STAND_IN])
HALF, FULL = torch.bfloat16, torch.float32


def listed_operators():
    """Each operator in PyTorch's lists for CUDA, and in the dispatcher's for the CPU."""
    header = Path(torch.__file__).with_name("include") / "ATen/autocast_mode.h"
    lists = header.read_text().partition("#define AT_FORALL_LOWER_PRECISION_FP")[2]
    names = {".".join(filter(None, m)) for m in re.findall(r" _\((\w+)(?:, (\w+))?\)", lists)}
    assert len(names) > 100
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    names |= {name.removeprefix("aten::") for name in on_cpu if name.startswith("aten::")}
    names.remove("binary_cross_entropy")  # CUDA refuses it under autocast.
    names = {name for name in names if not re.search("[Dd]imname|names_", name)}  # Named tensors.
    for name in sorted(names | {"norm.Scalar", "norm.ScalarOpt_dim"}):
        packet, _, overload = name.partition(".")
        yield name, getattr(getattr(torch.ops.aten, packet), overload or "default")


class Reached(Exception):
    pass


def dtypes_below_autocast(device):
    """For each operator and mix of inputs, the dtypes that autocast hands on. A kernel just below
    it notes them, so the arguments need not make sense to the operator."""
    if device == "cpu":
        _rules = DeviceAutocast("cuda")
    found, library = {}, torch.library.Library("aten", "IMPL")
    reached = []

    def note(*args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        result = [leaf for leaf in leaves if isinstance(leaf, torch.dtype)]
        reached.append(result or [leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)])
        raise Reached

    operators = dict(listed_operators())
    with FakeTensorMode():
        tensors = {t: torch.empty(2, dtype=t, device=device) for t in (HALF, FULL, torch.float64)}
    for name in [*operators, "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype"]:
        library.impl(name, note, "Autograd" + device.upper(), allow_override=True)
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", HALF)
    for name, operator in operators.items():
        for first, others in [(HALF, HALF), (FULL, FULL), (HALF, FULL), (torch.float64,) * 2]:
            given = {}
            for argument in operator._schema.arguments:
                if not argument.has_default_value():
                    has_tensor = any(isinstance(v, torch.Tensor) for v in tree_leaves(given))
                    tensor = tensors[others if has_tensor else first]
                    given[argument.name] = example(str(argument.type), tensor)
            with pytest.raises(Reached):
                operator(**given)
            found[name, first, others] = reached.pop()
    return found


def example(kind, tensor):
    if inner := re.fullmatch(r"(List|Optional)\[(.*)\]", kind):
        item = example(inner[2], tensor)
        return [item] if inner[1] == "List" else item
    return {"Tensor": tensor, "bool": False, "str": "text", "float": 1.0}.get(kind, 1)


@pytest.mark.filterwarnings("ignore")
def test_each_operator_of_the_autocast_lists_gets_the_dtypes_of_fake_cuda_tensors():
    cuda, ours = (values(run(1, dtypes_below_autocast, d, backend=""))[0] for d in ("cuda", "cpu"))
    assert cuda["layer_norm", HALF, HALF] == [FULL] and cuda["mm", FULL, FULL] == [HALF] * 2
    assert {case: (ours[case], cuda[case]) for case in cuda if ours[case] != cuda[case]} == {}


def endings(kind):
    """Ways for a stage to end whose dtype depends on the device's autocast."""

    class InFloat(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=kind, cast_inputs=FULL)
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * 2

    @torch.library.custom_op("preshape_test::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(torch.empty_like)
    doubled.register_autograd(lambda _, gradient: gradient * 2)
    if kind == "cuda" or torch.__version__ >= "2.16":
        doubled.register_autocast(kind, FULL)

    def without_autocast(device_type, x):
        with torch.autocast(device_type, enabled=False):
            return x.softmax(-1)

    return [
        lambda x: F.layer_norm(x, [WIDTH]),
        lambda x: F.rms_norm(x, [WIDTH]),
        lambda x: x.softmax(-1),
        lambda x: x.softmax(-1, dtype=HALF),
        lambda x: x**2,
        lambda x: x.sum(-1, keepdim=True),
        lambda x: F.normalize(x, dim=-1),
        lambda x: F.pad(x, (1, 1), "reflect"),
        lambda x: F.interpolate(x, 2 * WIDTH),
        lambda x: x.float().to(torch.get_autocast_dtype(kind)),
        lambda x: x.float() if torch.is_autocast_enabled(kind) else x,
        lambda x: without_autocast(kind, x),
        lambda x: without_autocast(x.device.type, x),
        InFloat.apply,
        doubled,
    ]


def under_autocast(inside):
    preshape.enable(strict=True)
    device = own_device()
    autocast = partial(torch.autocast, device.type, HALF, cache_enabled=False)
    functions = endings(device.type)

    def first(layer, x):
        with autocast() if inside else torch.enable_grad():
            return tuple(function(layer.map(x)) for function in functions)

    def last(layer, *parts):
        return layer.map(sum(part.float()[..., :WIDTH] for part in parts))

    trainer = Trainer(layers(first, last), device=device, tolerance={"rtol": 0.05, "atol": 0.5})
    for length in (5, 7, 9):
        trainer.step(data(8, length), context=torch.enable_grad if inside else autocast)
    with autocast():
        return [part.dtype for part in first(trainer.reference[0], data().to(device))]


def assert_traced_and_never_corrected(folder):
    assert set(boundaries(folder, "state")) == {"inferred"}
    assert not any(boundaries(folder, "corrections"))


@on_devices
@pytest.mark.parametrize("inside", [False, True], ids=["around the step", "in the stage"])
def test_boundaries_under_autocast_need_no_correction(backend, inside, tmp_path):
    dtypes = values(run(2, under_autocast, inside, backend=backend, PRESHAPE_REPORT=tmp_path))[0]
    assert dtypes[:4] == [FULL, FULL, FULL, HALF]
    assert_traced_and_never_corrected(tmp_path)


def dtypes_of_endings(device):
    fakes = FakeTensorMode()
    functions = endings("cuda")
    if device == "cuda":  # With no GPU, torch.autocast would turn itself off.
        torch.cuda.amp.common.amp_definitely_not_available = lambda: False
        torch.cuda.is_bf16_supported = lambda: True
    as_traced = partial(StandIns, fakes, ConstantsStayReal(), torch.device("cuda"))
    with fakes, as_traced() if device == "cpu" else nullcontext(), torch.autocast("cuda", HALF):
        x = torch.empty(2, WIDTH, WIDTH, dtype=HALF, device="cuda")
        return [function(x).dtype for function in functions]


def test_whole_calls_get_the_dtypes_of_fake_cuda_tensors():
    cuda, ours = (values(run(1, dtypes_of_endings, d, backend=""))[0] for d in ("cuda", "cpu"))
    assert ours == cuda and set(cuda) == {HALF, FULL}


def causal(batch, head, query, key):
    return query >= key


def with_flex_attention(mask_is_given):
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    preshape.enable(strict=True)
    device = own_device()
    attend = torch.compile(flex_attention) if device.type == "cuda" else flex_attention

    def mask_for(length):
        return create_block_mask(causal, None, None, length, length, device=device)

    def first(layer, x):
        heads = layer.map(x).repeat(1, 1, 8).unflatten(-1, (2, 32)).transpose(1, 2)
        mask = layer.masks[0] if mask_is_given else mask_for(x.shape[1])
        output, extra = attend(
            heads,
            heads[:, :1],
            heads[:, :1, :, :16],
            block_mask=mask,
            enable_gqa=True,
            return_aux=AuxRequest(lse=True),
        )
        return output.transpose(1, 2).view(*x.shape[:2], -1), extra.lse

    def last(layer, x, sums):
        return layer.map(x[..., :WIDTH].float()) + sums.mean()

    trainer = Trainer(layers(first, last), device=device, reference=False)
    autocast = partial(torch.autocast, device.type, HALF, cache_enabled=False)
    for length in (5, 7, 9, 11) if mask_is_given else (130, 140, 150, 260):  # A block has 128.
        trainer.modules[0].masks = [mask_for(length)]
        losses = trainer.run(
            data(8, length).to(device), target=torch.zeros(8, device=device), context=autocast
        )
        assert all(loss.isfinite() for loss in losses)


@on_devices
@pytest.mark.parametrize("mask_is_given", [True, False], ids=["given mask", "own mask"])
def test_flex_attention_is_traced_for_any_length(backend, mask_is_given, tmp_path):
    options = {"backend": backend, "timeout": 240, "PRESHAPE_REPORT": tmp_path}
    run(2, with_flex_attention, mask_is_given, **options)
    assert_traced_and_never_corrected(tmp_path)
    assert [step["traces"] for step in records(tmp_path, 0)][2:] == [0, 0]


@contextmanager
def only(kernel, x):
    """The STAND-IN has only the math kernel, so there the choice holds just for the trace."""
    is_real = x.device.type == stand_in.NAME
    with sdpa_kernel(SDPBackend.MATH if is_real else kernel):
        yield


def asking_the_device():
    preshape.enable(strict=True)
    device = own_device()
    gpu = torch.get_device_module(device)
    capability = gpu.get_device_capability  # As after `from torch.cuda import ...`.
    names = "MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"

    def first(layer, x):
        heads, outputs = layer.map(x).repeat(1, 1, 8).to(HALF)[:, None], []
        for name in names:
            with only(getattr(SDPBackend, name), x):
                outputs.append(F.scaled_dot_product_attention(heads, heads, heads))
        gpu.current_stream().wait_stream(torch.accelerator.current_stream())
        with gpu.stream(gpu.current_stream()):
            ones = torch.ones(capability()[0], device=gpu.current_device())
        ones = ones + torch.ones(1).to(gpu.current_device())
        ones = ones + torch.ones(1, device=torch.device(x.device.type, 0))
        return sum(outputs)[:, 0, :, :WIDTH].float(), x.sum() * ones

    trainer = Trainer(
        layers(first, lambda layer, x, _: layer.map(x)),
        device=device,
        tolerance={"rtol": 0.05, "atol": 0.5},
    )
    trainer.step(data())


@on_devices
def test_each_attention_kernel_and_questions_to_the_device_are_traced(backend, tmp_path):
    run(2, asking_the_device, backend=backend, PRESHAPE_REPORT=tmp_path)
    assert_traced_and_never_corrected(tmp_path)


def asking_torch_cuda():
    """The three answers are made up, and everything else is the real torch.cuda with no GPU."""
    from torch.cuda import Event, current_stream, get_device_capability, synchronize

    cuda, device = torch.cuda, torch.device("cuda", 1)
    properties = SimpleNamespace(major=9, minor=0, name="H100", total_memory=80)
    answers = {"current_device": 1, "get_device_properties": properties, "is_available": True}
    with mock.patch.multiple(cuda, **{k: mock.Mock(return_value=v) for k, v in answers.items()}):
        ask_device(device)
    fakes, made_earlier = FakeTensorMode(allow_non_fake_inputs=True), Event()
    with fakes, StandIns(fakes, ConstantsStayReal(), device):
        side = cuda.Stream()
        side.wait_stream(current_stream())
        with cuda.device(device), cuda.stream(side), torch.autocast("cuda", HALF):
            x = torch.ones(4, 4, device=cuda.current_device()).cuda()
            x.record_stream(side)
            dtypes = (x @ x).dtype, (x @ x).sum().dtype
        for event in (cuda.Event(), Event(), made_earlier):
            event.record()
            event.synchronize()
        with torch.random.fork_rng([1]):
            cuda.manual_seed(0)
        assert torch.get_device_module(x.device).get_device_capability(x.device) == (9, 0)
        assert cuda.mem_get_info() == (80, 80) and not cuda.memory_stats()["num_ooms"]
        synchronize()
        return get_device_capability(device), cuda.is_bf16_supported(), dtypes


def test_torch_cuda_answers_in_a_trace_without_the_device():
    assert values(run(1, asking_torch_cuda, backend="")) == [((9, 0), True, (HALF, FULL))]
