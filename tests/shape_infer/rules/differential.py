"""Compares the rules with PyTorch on the ATen calls that its OpInfo samples make.

Run as a program, it takes every sample, and lists what the rules refuse or are lenient about.
"""

import json
import random
import sys
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from itertools import islice

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.shape_infer.rules.runs import agrees, observe, short
from tools.rules.ops import call

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
]


def encode(value):
    if isinstance(value, torch.Tensor):
        return {
            "shape": list(value.shape),
            "dtype": short(value.dtype),
            "requires_grad": value.requires_grad,
            "device": value.device.type,
        }
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, float | complex | torch.dtype | torch.device):
        return {type(value).__name__: short(value)}
    return value if isinstance(value, int | str | None) else short(value)


def tensors(inputs):
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]


def request(operator, inputs, results=1, growth=0, grad_enabled=True, autocast=None):
    names = [argument.name for argument in operator._schema.arguments]
    arguments = dict(zip(names, inputs[0], strict=False)) | inputs[1]
    return json.dumps(
        {
            "target": str(operator),
            "arguments": {name: encode(arguments[name]) for name in names if name in arguments},
            "results": results,
            "growth": growth,
            "grad_enabled": grad_enabled,
            "autocast": autocast and {"device": autocast[0], "dtype": short(autocast[1])},
        }
    )


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, (args, kwargs or {})))
        return operator(*args, **(kwargs or {}))


def calls_of(function, sample):
    """The calls that export keeps, which inference mode leaves whole, and then their parts."""
    recorder = Recorder()
    for mode in (torch.inference_mode, nullcontext):
        with suppress(Exception), mode(), recorder:
            function(sample.input, *sample.args, **sample.kwargs)
    return recorder.calls


class Comparison:
    """`verdicts[verdict][operator]` lists the calls. "lenient" ones only PyTorch rejects."""

    def __init__(self):
        self.verdicts = defaultdict(lambda: defaultdict(list))
        self.samples = 0
        self.right = 0
        self.seen = set()
        self.random = random.Random(0)
        self.ruled = set(json.loads(call("operators")))

    def count(self, verdict):
        return sum(map(len, self.verdicts[verdict].values()))

    def judge(self, operator, inputs, traced=None, **mode):
        """Runs the call on `inputs`; the rules see `traced` if given. Returns whether it ran."""
        fresh = tree_map_only(torch.Tensor, torch.clone, inputs)
        cast = torch.autocast(*mode["autocast"]) if "autocast" in mode else nullcontext()
        try:
            with torch.set_grad_enabled(mode.get("grad_enabled", True)), cast:
                real = [observe(leaf) for leaf in tree_leaves(operator(*fresh[0], **fresh[1]))]
        except Exception as error:
            real = str(error).partition("\n")[0]
        ran = isinstance(real, list)
        text = request(operator, traced or inputs, len(real) if ran else 1, **mode)
        answer = json.loads(call("infer_call", text))
        if "refused" in answer:
            verdict = "refused"
        elif "outside" in answer or (
            traced and "results of the trace" in answer.get("rejected", "")
        ):
            verdict = "outside the conditions"
        elif not ran:
            verdict = "rejected by both" if "rejected" in answer else "lenient"
        else:
            verdict = "right" if agrees(answer.get("results", "rejected"), real) else "wrong"
        self.verdicts[verdict][operator._schema.name].append((text, answer, real))
        self.right += verdict == "right"
        return ran

    def compare(self, operator, inputs):
        """Judges a call as it is, then with gradients, other dtypes, autocast and other sizes."""
        if any(tensor.layout != torch.strided for tensor in tensors(inputs)):
            return
        text = request(operator, inputs)
        if text in self.seen:
            return
        self.seen.add(text)

        def vary(change):
            return tree_map_only(torch.Tensor, change, plain)

        def trainable(tensor):
            wanted = tensor.dtype.is_floating_point and self.random.random() < 0.6
            return tensor.detach().requires_grad_(wanted)

        def retyped(choices):
            return vary(lambda t: t.to(self.random.choice(choices)) if t.is_floating_point() else t)

        def grown(tensor):
            return tensor.new_zeros([size + 2 * (size > 1) for size in tensor.shape])

        # A graph does not hold strides, and the rules take a reshape to be a view.
        dense = torch.contiguous_format
        plain = tree_map_only(torch.Tensor, lambda t: t.detach().clone(memory_format=dense), inputs)
        name = operator._schema.name.removeprefix("aten::")
        if not self.judge(operator, plain) or not {name, name.removesuffix("_")} & self.ruled:
            return
        self.judge(operator, vary(grown), traced=plain, growth=2)
        if not any(tensor.is_floating_point() for tensor in tensors(plain)):
            return
        self.judge(operator, vary(trainable))
        # contiguous() is traced only where it copies.
        if name != "contiguous":
            self.judge(operator, vary(trainable), grad_enabled=False)
        self.judge(operator, retyped(DTYPES))
        mixed = retyped([torch.float32, torch.bfloat16])
        self.judge(operator, mixed, autocast=("cpu", torch.bfloat16))

    def add(self, info, limit):
        samples = []
        for dtype, share in ((torch.float32, 1), (torch.int64, 4), (torch.bool, 16)):
            if info.supports_dtype(dtype, "cpu"):
                samples += islice(info.sample_inputs("cpu", dtype), limit and limit // share)
        for index, sample in enumerate(samples):
            calls = calls_of(info.op, sample)
            if info.inplace_variant and index % 3 == 0 and isinstance(sample.input, torch.Tensor):
                sample.input = sample.input.clone()
                calls += calls_of(info.inplace_variant, sample)
            before = self.right
            for operator, inputs in calls:
                self.compare(operator, inputs)
            self.samples += self.right > before
        if info.error_inputs_func:
            for bad in islice(info.error_inputs("cpu"), limit):
                for operator, inputs in calls_of(info.op, bad.sample_input)[-1:]:
                    self.compare(operator, inputs)

    def operators(self, verdict):
        """An operator and its in-place variant count as one."""
        return {name.removesuffix("_") for name in self.verdicts[verdict]}

    def summary(self):
        lines = [f"{self.samples} OpInfo samples made a new call that was inferred"]
        for verdict in sorted({*self.verdicts, "wrong"}):
            operators = len(self.operators(verdict))
            lines.append(f"{verdict}: {self.count(verdict)} calls of {operators} operators")
        return "\n".join(lines)


def run(limit=None):
    """`limit` caps the samples taken from each OpInfo."""
    from torch.testing._internal.common_methods_invocations import op_db

    comparison = Comparison()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info in op_db:
            comparison.add(info, limit)
    return comparison


if __name__ == "__main__":
    result = run()
    for verdict in ("refused", "lenient"):
        counts = Counter({name: len(calls) for name, calls in result.verdicts[verdict].items()})
        print(f"Most often {verdict}:", counts.most_common(20))
    for calls in result.verdicts["wrong"].values():
        print("Wrong:", *calls[0])
    print(result.summary())
    sys.exit(result.count("wrong") > 0)
