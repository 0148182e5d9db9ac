"""What the compiler is asked for, and when. The back end only takes notes."""

import json
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path

import preshape
import pytest
import torch
from preshape._core.priming import history
from preshape._core.priming.run import PrimeRun
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.plugin.ranks import launch, logs, run, values
from tests.plugin.trainer import WIDTH, Layer, Trainer, data, layers, records

ANY = "any"


class Compiler:
    """Notes each graph's input, and whether it was compiled in priming."""

    def __init__(self, **options):
        self.shapes, self.late, self._priming, self._options = [], 0, False, options
        self._backend, forward = self.backend, PrimeRun.forward

        def noted(*args):
            self._priming = True
            outputs = forward(*args)
            self._priming = False
            return outputs

        PrimeRun.forward = noted

    def backend(self, graph, _inputs):
        found = [n.meta["example_value"] for n in graph.graph.find_nodes(op="placeholder")]
        (shape,) = [value.shape for value in found if getattr(value, "ndim", 0) == 3]
        self.shapes.append([int(size) if str(size).isdigit() else ANY for size in shape])
        self.late += not self._priming
        return graph.forward

    def wrap(self, module):
        module.map.compile(backend=self._backend, **self._options)
        return module


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()


def stages(*functions):
    made = layers(*functions)
    for stage in made:
        stage.map = Block(WIDTH, WIDTH)
    return made


def train(lengths, functions=(None, None), schedule="1F1B", **options):
    """A negative length is an evaluation step."""
    preshape.enable()
    compiler = Compiler(**options)
    trainer = Trainer(stages(*functions), schedule, wrap=compiler.wrap)
    for length in lengths:
        trainer.step(data(8, abs(length)), train=length > 0)
    return compiler.shapes, compiler.late


def uneven(schedule):
    return train([5, 5, 7, 11, 1, -6, -9, -12], [None] * 4, schedule)


@pytest.mark.parametrize(
    ("schedule", "ranks"), [("1F1B", 4), ("Interleaved1F1B", 2), ("ZBVZeroBubble", 2)]
)
def test_on_request_each_new_kind_of_shape_is_compiled_in_priming(schedule, ranks, tmp_path):
    for shapes, late in values(
        run(ranks, uneven, schedule, PRESHAPE_PRIME=1, PRESHAPE_REPORT=tmp_path)
    ):
        assert [key for key, _ in groupby(shape[1] for shape in shapes)] == [
            5,
            ANY,
            1,
            ANY,
        ] and not late
    assert [record["compiles"] for record in records(tmp_path, 1)] == [1, 0, 1, 0, 1, 1, 0, 0]


def test_a_size_is_dynamic_for_as_long_as_it_varies():
    def first_shape(*lengths):
        (shapes, _), (others, _) = values(run(2, train, lengths))
        assert shapes == others
        return shapes

    assert first_shape(5, 7) == [[2, 5, WIDTH], [2, ANY, WIDTH]]
    assert first_shape(9, 6, 11) == [[2, ANY, WIDTH]]
    assert first_shape(6, 6, 6) == [[2, ANY, WIDTH]]
    assert first_shape(6, -9) == [[2, 6, WIDTH], [2, ANY, WIDTH]]
    assert first_shape(6) == [[2, 6, WIDTH]]


def thinned(stage, x):
    return stage.map(x[:, : x.shape[1] // 3 + 2].contiguous()).repeat(1, 2, 1)


def test_derived_sizes_behind_eager_code_are_dynamic_from_the_start():
    outcomes = run(3, train, [30, 45, 60], [thinned] * 3, PRESHAPE_VARYING_DIMS="1")
    assert values(outcomes) == [([[2, ANY, WIDTH]], 0)] * 3


def test_a_length_that_equals_the_width_is_not_tied_to_it():
    outcomes = run(2, train, [WIDTH, 5, 11], PRESHAPE_VARYING_DIMS="1")
    assert values(outcomes) == [([[2, ANY, WIDTH]], 0)] * 2


def marked(stage, x):
    x = x + 0
    if type(x) is torch.Tensor:
        torch._dynamo.mark_static(x, 1)
    return stage.map(x)


def the_users_way(mark):
    return train([5], [marked] * 2) if mark else train([5, 7, 9], dynamic=False)


@pytest.mark.parametrize("mark", [False, True])
def test_the_users_own_choice_wins(mark):
    outcomes = run(2, the_users_way, mark, PRESHAPE_VARYING_DIMS="1", PRESHAPE_PRIME=1)
    lengths = [5] if mark else [5, 7, 9]
    assert values(outcomes) == [([[2, length, WIDTH] for length in lengths], 0)] * 2


def test_a_misspelt_or_absent_dimension_is_named():
    for outcome in launch(2, train, [5], PRESHAPE_VARYING_DIMS="seq"):
        assert "PRESHAPE_VARYING_DIMS=seq is not understood" in outcome.error
    log = logs(run(2, train, [5], PRESHAPE_VARYING_DIMS="[0, 3]"))
    assert "names dimension 3, but the first input is [2, 5, 8]" in log


def resumed(state, lengths):
    compiler = Compiler()
    trainer = Trainer(stages(None, None), wrap=compiler.wrap)
    attachment = preshape.attach(trainer.schedule)
    attachment.load_state_dict(state)
    for length in lengths:
        trainer.step(data(8, length))
    return compiler.shapes, attachment.state_dict()


def test_a_checkpoint_or_a_plan_says_what_varies(tmp_path):
    plan = tmp_path / "plan.json"
    (_, state), _ = values(run(2, resumed, {"plan": ""}, [5, 7], PRESHAPE_SAVE_PLAN=plan))
    for saved, settings in ((state, {}), ({"plan": ""}, {"PRESHAPE_PLAN": plan})):
        cache = tmp_path / f"cache{len(settings)}"
        outcomes = run(2, resumed, saved, [9, 11], PRESHAPE_CACHE_DIR=cache, **settings)
        assert [shapes for shapes, _ in values(outcomes)] == [[[2, ANY, WIDTH]]] * 2


def without_the_hook():
    history.FUNCTION = "absent"
    return train([5, 7, 9])


def test_a_compiler_that_cannot_be_told_still_compiles_in_priming():
    for _ in ("cold", "warm"):
        assert (
            values(run(2, without_the_hook, PRESHAPE_PRIME=1))
            == [([[2, 5, WIDTH], [2, ANY, WIDTH]], 0)] * 2
        )


def counting(stage, x):
    stage.calls = getattr(stage, "calls", 0) + 1
    return stage.map(x) / stage.calls


@pytest.mark.parametrize(("prime", "late"), [("auto", 1), ("1", 0)])
def test_a_new_length_is_primed_only_on_request(prime, late):
    outcomes = run(2, train, [5, 7, 1, 9], [None, counting], PRESHAPE_PRIME=prime)
    assert [count for _, count in values(outcomes)] == [2 * late] * 2
    assert logs(outcomes).count("this step compiles stage after stage; set PRESHAPE_VAR") == late


def replicas(shard):
    preshape.enable()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    compiler, group = Compiler(), mesh["dp"].get_group()

    def summing(stage, x):
        total = torch.ops._c10d_functional.all_reduce(x.detach().sum(), "sum", group.group_name)
        return stage.map(x) + torch.ops._c10d_functional.wait_tensor(total) / 100

    def wrap(module):
        if shard != "eager":
            compiler.wrap(module)
        if shard != "own collective":
            fully_shard(module.map, mesh=mesh["dp"])
            fully_shard(module, mesh=mesh["dp"])
        return module

    modules = stages(*[summing if shard == "own collective" else None] * 2)
    trainer = Trainer(modules, group=mesh["pp"].get_group(), wrap=wrap, reference=False)
    losses = []
    for length in [5, 7, -7, 1, 9] if mesh["dp"].get_local_rank() else [5, 5, -5, 6, 1]:
        losses += trainer.run(data(8, abs(length)), train=length > 0)
    gradients = [p.grad for p in trainer.stages[0].submod.parameters()]
    whole = [getattr(each, "full_tensor", each.clone)().tolist() for each in gradients]
    return compiler.late, [loss.item() for loss in losses], whole


def test_sharded_replicas_prime_alone_when_their_lengths_change_apart():
    eager, compiled = (
        values(run(4, replicas, kind, PRESHAPE_PRIME=1)) for kind in ("eager", "compiled")
    )
    assert compiled == eager


def test_a_stage_with_a_collective_of_its_own_never_primes_alone(tmp_path):
    never, always = (
        values(
            run(4, replicas, "own collective", PRESHAPE_PRIME=n, PRESHAPE_CACHE_DIR=tmp_path / n)
        )
        for n in "01"
    )
    assert [each[1:] for each in always] == [each[1:] for each in never]


def with_positions(length):
    """The integers are positions, far into the sequence."""

    def first(stage, x):
        return stage.map(x), torch.full((2,), x.shape[1] - 1)

    def second(stage, x, last):
        if type(last) is torch.Tensor:
            seen.append(last[0].item())
        return stage.map(x)

    preshape.enable(prime=1)
    seen = []
    Trainer([Layer(first), Layer(second)], reference=False).run(data(8, length))
    return len(seen) - 4, next(iter(seen), None)


def test_integers_are_primed_only_with_values_that_fit(tmp_path):
    def primed(length):
        return values(run(2, with_positions, length, PRESHAPE_CACHE_DIR=tmp_path))[1]

    # A value that an earlier run received is used if it fits. Otherwise the stage waits for one.
    assert primed(20) == (1, 19)
    assert primed(30) == (1, 19)
    assert primed(10) == (1, 9)
    entries = [json.loads(file.read_text().splitlines()[1]) for file in tmp_path.iterdir()]
    ((habit,),) = [entry["value"]["habits"] for entry in entries if "habits" in entry["value"]]
    assert (habit["shapes"], habit["ranges"]) == ([[2, 10, WIDTH], [2]], [[0, 0], [9, 9]])


def in_shadow():
    def slow(stage, x):
        if type(x) is torch.Tensor and not slept:
            slept.append(time.sleep(0.5))
        return stage.map(x)

    slept = []
    preshape.enable()
    Trainer(layers(slow, slow), reference=False).run(data())


def test_shadow_takes_priming_off_the_time_that_it_would_save(tmp_path):
    run(2, in_shadow, PRESHAPE="shadow", PRESHAPE_PRIME=1, PRESHAPE_REPORT=tmp_path)
    (record,) = records(tmp_path, 1)
    assert record["shadow"]["saved_seconds"] <= record["seconds"] - 0.5


def test_cache_explain_compares_training_with_training():
    run(2, train, [5, -5])
    command = [Path(sys.executable).with_name("preshape"), "cache", "explain"]
    text = subprocess.check_output(command, text=True)
    assert all(line.endswith("nothing to compare") for line in text.splitlines())
    assert "stage 0 of 2 (Layer):" in text and "stage 0 of 2 (Layer), evaluation:" in text
