"""What a real run gives, and what the rules say of it, in one form."""

import json

import torch

from tools.rules.ops import call


def short(value):
    return str(value).removeprefix("torch.")


def observe(value):
    if isinstance(value, torch.Tensor):
        return [list(value.shape), short(value.dtype), value.requires_grad]
    return value


def agrees(inferred, real):
    """None stands for a number that depends on data; of an "unknown" result nothing is claimed."""
    if isinstance(inferred, list) and isinstance(real, list):
        return len(inferred) == len(real) and all(map(agrees, inferred, real))
    return inferred in (real, "unknown") or (inferred is None and not isinstance(real, list))


def real_run(program, inputs):
    """Every tensor of a run with real data, by its name in the graph."""
    state = {**program.state_dict, **program.constants}
    given = iter(inputs)
    specs = program.graph_signature.input_specs
    arguments = [state[spec.target] if spec.target else next(given) for spec in specs]
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    interpreter.run(*arguments, enable_io_processing=False)
    return {
        node.name: observe(value)
        for node, value in interpreter.env.items()
        if isinstance(value, torch.Tensor)
    }


def inferred_values(archive, shapes, rules_only=True):
    sizes = [size for shape in shapes for size in shape]
    answer = json.loads(call("infer_values", str(archive), sizes, rules_only))
    assert "outside" not in answer, f"{shapes} break the condition {answer['outside']}"
    return answer["values"]
