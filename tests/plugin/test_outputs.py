"""Whatever a stage returns crosses its boundary, and whatever it is given is no obstacle."""

import collections
import dataclasses
import itertools
from functools import partial
from types import SimpleNamespace

import preshape
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

from tests.plugin.ranks import launch, logs, run
from tests.plugin.test_schedules import STAGES
from tests.plugin.test_tracing import branches, pools
from tests.plugin.trainer import Trainer, assert_no_round, boundaries, data, layers, traces

Pair = collections.namedtuple("Pair", "hidden scale")


@dataclasses.dataclass(frozen=True, slots=True)
class Carried:
    hidden: torch.Tensor
    names: list


def expect(holds, value):
    assert holds
    return value


def of_type(kind, value):
    assert type(value) is kind
    return value


OUTPUTS = {
    "none": (lambda h: (None, h, None), lambda a, h, b: expect(a is b is None, h)),
    "list": (lambda h: [h, h.cos()], lambda a, b: a * b),
    "numbers": (
        lambda h: (h, h.shape[1], 0.5, True, 10**30, float("inf"), "é\n\ud800"),
        lambda h, n, x, b, *rest: expect(
            b is True and rest == (10**30, float("inf"), "é\n\ud800"), h * x / n
        ),
    ),
    "a number from values": (lambda h: (h, h.sum().item()), lambda h, total: h * total),
    "nested": (
        lambda h: ({"a": (h, [h.cos(), None]), 3: {}}, h.shape, h.dtype),
        lambda d, shape, dtype: (
            (d["a"][0] * d["a"][1][0]).view(of_type(torch.Size, shape)).to(dtype)
        ),
    ),
    "dictionary": (lambda h: collections.OrderedDict(h=h), lambda d: d.popitem(last=False)[1]),
    "named tuple": (lambda h: Pair(h, 2), lambda p: of_type(Pair, p).hidden * p.scale),
    "structure of torch": (lambda h: h.sort(-1), lambda found: found.values * found.indices),
    "model output": (
        lambda h: BaseModelOutput(h, hidden_states=(h.cos(),)),
        lambda o: expect(o.attentions is None, o[0] * of_type(BaseModelOutput, o).hidden_states[0]),
    ),
    "dataclass": (lambda h: Carried(h, ["a"]), lambda c: c.hidden * len(c.names)),
    "empty and twice": (lambda h: (h[:0], h, h), lambda empty, a, b: a * b + empty.sum()),
    "changing count": (
        lambda h: [h] * (1 + int((h > 0).sum()) % 3),
        lambda *hs: torch.stack(hs).sum(0),
    ),
    "changing dtype": (lambda h: h.double() if h.sum() > 0 else h, lambda h: h.float()),
    "no dtype of a plan": (
        lambda h: (h, torch.ones(4, dtype=torch.uint8).view(torch.bits8)),
        lambda h, bits: h * expect(bits.dtype == torch.bits8, bits).view(torch.uint8).sum(),
    ),
}


def structured(name, schedule):
    preshape.enable()
    give, take = OUTPUTS[name]
    middle = lambda s, *args: give(s.map(take(*args)))  # noqa: E731
    first, last = lambda s, x: give(s.map(x)), lambda s, *args: s.map(take(*args))
    trainer = Trainer(layers(first, *[middle] * (STAGES[schedule] - 2), last), schedule)
    for length, train in [(5, True), (5, True), (7, False), (3, True)]:
        trainer.step(data(8, length), train)
    assert trainer.counts["extra_forwards"] == 0


@pytest.mark.parametrize("name", OUTPUTS)
def test_output(name):
    for schedule in ("1F1B", "ZBVZeroBubble"):
        run(2, structured, name, schedule)


def structured_last():
    preshape.enable()
    last = lambda s, x: {"logits": s.map(x), "nothing": None}  # noqa: E731
    loss = lambda output, _: output["logits"].square().mean()  # noqa: E731
    trainer = Trainer(layers(None, last), loss=loss)
    trainer.schedule.step = partial(trainer.schedule.step, return_outputs=False)
    trainer.step(data())


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its schedules always merge the outputs")
def test_the_loss_gets_the_last_stages_output_as_it_is():
    run(2, structured_last)


def keeps_some(layer, x):
    return layer.map(x)[:, x[0, :, 0] > -0.7].sin()


def dropping(schedule):
    preshape.enable()
    trainer = Trainer(layers(*[keeps_some] * (STAGES[schedule] - 1), pools), schedule)
    for length, train in [(30, True), (30, True), (90, True), (30, False), (40, True)]:
        trainer.step(data(8, length), train)
    return trainer.counts


@pytest.mark.parametrize("schedule", STAGES)
def test_sizes_that_depend_on_values(schedule):
    assert_no_round(run(2, dropping, schedule))


def nested(depth):
    return (nested(depth - 1), None) if depth else ()


BAD = {
    "output 1['cache'] is a SimpleNamespace, which cannot cross": lambda: {
        "cache": SimpleNamespace()
    },
    "output 1 is a fake or meta tensor": lambda: torch.empty(2, device="meta"),
    "output 1 is not a dense tensor": lambda: torch.eye(2).to_sparse(),
    "the limit is 1048576": lambda: "x" * 2**20,
    "nested more than 32 deep": lambda: nested(40),
}


def bad_output(message):
    preshape.enable()
    Trainer(layers(lambda s, x: (s.map(x), BAD[message]()), lambda s, x, _: s.map(x))).run(data())


@pytest.mark.parametrize("message", BAD)
def test_an_output_that_cannot_cross_is_named_on_every_rank(message):
    assert all(message in outcome.error for outcome in launch(2, bad_output, message))


KEYWORDS = {
    "integer": lambda step: step + 2,
    "float": lambda step: 1 / (step + 1),
    "list": lambda step: list(range(step + 1)),
    "name": lambda step: f"request {step}",
    "opaque": lambda step: SimpleNamespace(step=step),
}


def changing_keyword(name, promise, traceable):
    preshape.enable(fixed_shapes=promise == "fixed")
    first = lambda s, x, extra: s.map(x) if traceable else branches(s, x)  # noqa: E731
    trainer = Trainer(layers(first, lambda s, x, extra: s.map(x)))
    for step in range(8):
        if promise == "bind":
            preshape.bind(trainer.schedule, [data().shape])
        trainer.step(data(), extra=KEYWORDS[name](step))
    return trainer.counts


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_changing_keyword_breaks_no_promise_and_is_not_traced_for_ever(name, tmp_path):
    for promise, traceable in itertools.product(["fixed", "bind"], [True, False]):
        folder = tmp_path / f"{promise}{traceable}"
        variables = {"PRESHAPE_REPORT": folder, "PRESHAPE_CACHE_DIR": folder}
        outcomes = run(2, changing_keyword, name, promise, traceable, **variables)
        assert_no_round(outcomes)
        assert traces(outcomes)[0] <= 3
        assert boundaries(folder, "notes")[-4:] == [0] * 4


def thaws_and_casts():
    preshape.enable(fixed_shapes=True)
    trainer = Trainer(layers(None, None, None))
    for trainable, cast in [(0, 0), (0, 0), (1, 0), (1, 0), (1, 1), (1, 1), (0, 0), (1, 0)]:
        for module in (trainer.modules[0], trainer.reference[0]):
            module.requires_grad_(bool(trainable))
        context = partial(torch.autocast, "cpu", enabled=bool(cast), cache_enabled=False)
        trainer.step(data(), context=context)


def test_unfreezing_and_autocast_under_fixed_shapes(tmp_path):
    run(3, thaws_and_casts, PRESHAPE_REPORT=tmp_path)
    assert boundaries(tmp_path, "notes")[1::2] == [0] * 4


def saving(function):
    preshape.enable()
    trainer = Trainer(layers(None, function, lambda s, x, *_: pools(s, x)))
    for length in (20, 22, 27):
        trainer.step(data(8, length))


def shortens_untraceably(layer, x):
    return branches(layer, x)[:, 1:]


def with_none(layer, x):
    return layer.map(x), None


def test_a_learnt_formula_is_saved_as_a_plan_or_the_log_says_why_not(tmp_path):
    path = tmp_path / "plan.json"
    for function, cause in [(keeps_some, "depends on values"), (with_none, "a flat tuple")]:
        outcomes = run(3, saving, function, PRESHAPE_SAVE_PLAN=path)
        assert cause in logs(outcomes).partition("PRESHAPE_SAVE_PLAN was not written")[2]
        assert not path.exists()
    run(3, saving, shortens_untraceably, PRESHAPE_SAVE_PLAN=path)
    assert preshape.Plan.load(path).boundaries((2, 100, 8))[1][0]["shape"] == [2, 99, 8]
