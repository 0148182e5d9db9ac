"""The rules against PyTorch's own results."""

import json

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from tests.shape_infer.rules import differential
from tests.shape_infer.rules.runs import agrees, observe
from tools.rules.ops import call

aten = torch.ops.aten


def test_opinfo_samples():
    comparison = differential.run()
    print(comparison.summary())
    assert {name: calls[0] for name, calls in comparison.verdicts["wrong"].items()} == {}
    assert comparison.samples >= 10_000
    assert len(comparison.operators("right")) >= 300
    assert comparison.count("rejected by both") >= 1_000


def test_a_wrong_answer_is_noticed():
    comparison = differential.Comparison()
    comparison.judge(aten.relu.default, ([torch.ones(2, 3)], {}), traced=([torch.ones(3, 2)], {}))
    comparison.judge(aten.relu.default, ([torch.ones(2)], {}), traced=([torch.ones(2).half()], {}))
    assert comparison.count("wrong") == 2


def layers_without_opinfo():
    x = torch.randn(5, 3, 4)
    for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
        yield kind(4, 6), x
        yield kind(4, 6, num_layers=2, bidirectional=True, batch_first=True), x
    yield torch.nn.LSTM(4, 6, proj_size=2), x
    for kind in (torch.nn.LSTMCell, torch.nn.GRUCell, torch.nn.RNNCell):
        yield kind(4, 6), x[0]
    yield torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 6)), x


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_and_weight_norm():
    comparison = differential.Comparison()
    for layer, x in layers_without_opinfo():
        recorder = differential.Recorder()
        with torch.inference_mode(), recorder:
            layer(x)
        for operator, inputs in recorder.calls:
            comparison.compare(operator, inputs)
    assert comparison.verdicts["wrong"] == {}
    names = {"lstm", "gru", "rnn_tanh", "lstm_cell", "gru_cell", "rnn_tanh_cell", "_weight_norm"}
    assert {f"aten::{name}" for name in names} <= set(comparison.verdicts["right"])


def test_grouped_matmul():
    comparison = differential.Comparison()
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    for left, right, offs in [
        ((16, 8), (2, 8, 24), offsets),
        ((2, 32, 8), (8, 16), offsets),
        ((24, 16), (16, 8), offsets),
        ((2, 16, 8), (2, 8, 24), None),
    ]:
        operands = [torch.ones(shape, dtype=torch.bfloat16) for shape in (left, right)]
        comparison.judge(aten._grouped_mm.default, ([*operands, offs], {}))
    assert comparison.count("right") == 4


def test_backward_kernels_of_core_aten():
    model = torch.nn.Sequential(
        torch.nn.Embedding(9, 12),
        torch.nn.Conv2d(2, 4, 3),
        torch.nn.GroupNorm(2, 4),
        torch.nn.LayerNorm(10),
        torch.nn.AvgPool2d(2),
        torch.nn.MaxPool2d(2, 1),
        torch.nn.AdaptiveAvgPool2d(2),
    )
    loss = model(torch.randint(9, (3, 2, 10))).sum()
    with differential.Recorder() as recorder:
        loss.backward()
    comparison = differential.Comparison()
    for operator, inputs in recorder.calls:
        if "backward" in str(operator):
            comparison.judge(operator, inputs, grad_enabled=False)
    assert len(comparison.verdicts["right"]) == comparison.count("right") == 7


def cuda_calls(half, full):
    """`half` and `full` are 4 x 4, of float16 and float32."""
    yield aten.linear.default, full, full
    yield aten.matmul.default, half, full
    yield aten.einsum.default, "ij,ij->ij", [full, full]
    yield aten.softmax.int, half, -1
    yield aten.softmax.int, half, -1, torch.float16
    yield aten._softmax.default, half, -1, False
    yield aten.sum.dim_IntList, half, [0]
    yield aten.cumsum.default, half, 0
    yield aten.mean.dim, half, [0]
    yield aten.layer_norm.default, half, [4]
    yield aten.pow.Tensor_Scalar, half, 2
    yield aten.mse_loss.default, half, half
    yield aten.addcmul.default, half, half, full
    yield aten.addcmul.default, half, half, half
    yield aten.cat.default, [half, half]
    for operator in (aten.exp, aten.rsqrt, aten.sqrt, aten.square, aten.gelu, aten.softplus):
        yield operator.default, half


def test_cuda_autocast_on_fake_tensors():
    """PyTorch's autocast layer is real here; the kernels below it are not."""
    with FakeTensorMode():
        half, full = (torch.empty(4, 4, dtype=t, device="cuda") for t in (torch.half, torch.float))
        for operator, *arguments in cuda_calls(half, full):
            # torch.autocast would turn itself off where there is no GPU.
            torch.set_autocast_enabled("cuda", True)
            try:
                real = [observe(leaf) for leaf in tree_leaves(operator(*arguments))]
            finally:
                torch.set_autocast_enabled("cuda", False)
            request = differential.request(operator, (arguments, {}), autocast=("cuda", torch.half))
            assert agrees(json.loads(call("infer_call", request))["results"], real), operator
