"""Plans: made from an exported model, saved, loaded and evaluated. The work is done in C++."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Sequence
from typing import Any

import torch

from ._native import Error, call

Path = str | os.PathLike[str]


class Plan:
    """What crosses each boundary of a pipeline, as formulas in the sizes of its inputs.

    A plan never changes. Get one from `preshape.plan`, `Plan.load` or `Plan.from_json`.
    """

    __module__ = "preshape"

    def __init__(self, text: str) -> None:
        self._text: str = call("plan_parse", text)

    @classmethod
    def from_json(cls, text: str) -> Plan:
        return cls(text)

    @classmethod
    def load(cls, path: Path) -> Plan:
        return cls(call("plan_load", os.fspath(path)))

    def to_json(self) -> str:
        return self._text

    def save(self, path: Path) -> None:
        """Writes the whole file, or nothing."""
        call("plan_save", self._text, os.fspath(path))

    @property
    def num_stages(self) -> int:
        return len(json.loads(self._text)["stages"])

    @property
    def tied(self) -> list[dict[str, Any]]:
        """The parameters that several stages use, each with its "names" and "stages"."""
        return json.loads(self._text)["tied"]

    def boundaries(self, *input_shapes: Sequence[int]) -> list[list[dict[str, Any]]]:
        """The tensors at each boundary, given one microbatch's shape for each model input.

        Each has "name", "shape", "dtype", "requires_grad", "gradient" and "bytes".
        """
        try:
            shapes = [[operator.index(size) for size in shape] for shape in input_shapes]
        except TypeError:
            raise Error("preshape: give one shape for each input: boundaries((4, 2048))") from None
        return json.loads(call("plan_boundaries", self._text, json.dumps(shapes)))

    def __str__(self) -> str:
        return call("plan_table", self._text).rstrip("\n")

    def __repr__(self) -> str:
        return f"<preshape.Plan of {self.num_stages} stages>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


def plan(
    program: torch.export.ExportedProgram | Path | Sequence[Path],
    split: Sequence[str] | None = None,
    *,
    stages: int | None = None,
    rules_only: bool = False,
) -> Plan:
    """Cuts `program` before each module in `split`, or into `stages` of about equal compute.

    `program` is an ExportedProgram, the path of a .pt2 file, or a list of paths, one for each stage
    of a model that is already split. `rules_only` ignores the shapes that the tracer recorded.
    """
    if isinstance(split, str):
        split = split.split(",")
    request = json.dumps({"split": list(split or ()), "stages": stages, "rules_only": rules_only})
    paths: Sequence[Any] = program if isinstance(program, list | tuple) else [program]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        return Plan(call("plan_files", [os.fspath(path) for path in paths], request))
    return Plan(call("plan_program", program_json(program), request))


def program_json(program: Any) -> str:
    """The graph as torch.export.save writes it, with no weights."""
    if not isinstance(program, torch.export.ExportedProgram):
        kind = type(program).__name__
        raise Error(f"preshape: expected what torch.export.export returns, but got a {kind}")
    from torch._export.serde import schema, serialize

    serializer = serialize.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
    try:
        module = serializer.serialize(program.graph_module)
    except serialize.SerializeError as error:
        cause = str(error).partition("\n")[0]
        raise Error(f"preshape: PyTorch cannot serialise the program: {cause}") from error
    # A parameter may have been frozen since the trace.
    for placeholder, name in program.graph_signature.inputs_to_parameters.items():
        trainable = program.state_dict[name].requires_grad
        module.graph.tensor_values[placeholder].requires_grad = trainable
    whole = schema.ExportedProgram(
        graph_module=module,
        opset_version={},
        range_constraints=serialize.serialize_range_constraints(program.range_constraints),
        schema_version=schema.SchemaVersion(*schema.SCHEMA_VERSION),
        guards_code=program._guards_code,
    )
    return serialize._to_json_bytes(whole).decode()
