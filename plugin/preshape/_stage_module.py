"""One stage of an exported program as a trainable module. C++ decides what the stage holds."""

from __future__ import annotations

import json
import operator
import re
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import ConstantArgument
from torch.utils import _pytree as pytree

from ._native import Error, call
from ._plan import Plan, program_json

aten = torch.ops.aten


def stage_module(program: torch.export.ExportedProgram, plan: Plan, index: int) -> nn.Module:
    """Stage `index` of `program`. Its weights are the program's own, under their original names.

    Stage 0 takes the model's inputs, and a later stage the tensors of the boundary before it. The
    last stage returns the model's output, and any other a tuple of its boundary's tensors.
    """
    if not isinstance(plan, Plan):
        raise Error(f"preshape: expected a preshape.Plan, but got a {type(plan).__name__}")
    stage = json.loads(call("plan_stage", program_json(program), plan.to_json(), index))
    module = StageModule(program, stage, first=index == 0, last=index == plan.num_stages - 1)
    if module._preshape_tied:
        from ._tied import install

        install()
    return module


class StageModule(nn.Module):
    def __init__(self, program: Any, stage: dict[str, Any], first: bool, last: bool) -> None:
        super().__init__()
        self._preshape_tied: list[tuple[str, list[int]]] = [tuple(item) for item in stage["tied"]]
        specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self._weights: list[tuple[list[str], str]] = []
        for placeholder, name in stage["weights"].items():
            self._hold(program, specs[placeholder], name)
        signature = program.module_call_graph[0].signature
        self._argument_names = (signature.forward_arg_names or []) if first else []
        self._constants = [
            spec.arg.value
            for spec in program.graph_signature.input_specs
            if first and isinstance(spec.arg, ConstantArgument)
        ]
        self._input_count = len(stage["received"])
        lone = len(program.graph_signature.user_outputs) == 1
        self._output_spec = signature.out_spec if last and not lone else None
        # In a tuple, so that the graph is no submodule and adds no name to state_dict().
        self._graph = (_build_graph(program, stage, first, last),)

    def _hold(self, program: Any, spec: Any, name: str) -> None:
        *path, leaf = name.split(".")
        owner: nn.Module = self
        for part in path:
            if part not in owner._modules:
                owner._modules[part] = nn.Module()
            owner = owner._modules[part]
        tensor = program.state_dict.get(spec.target)
        if spec.kind.name == "PARAMETER":
            owner._parameters[leaf] = tensor
        else:
            persistent = tensor is not None
            tensor = tensor if persistent else program.constants[spec.target]
            owner.register_buffer(leaf, tensor, persistent=persistent)
        self._weights.append((path, leaf))

    def _weight(self, path: list[str], leaf: str) -> torch.Tensor:
        owner: nn.Module = self
        for part in path:
            owner = owner._modules[part]
        return getattr(owner, leaf)

    def _tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors among the arguments. The others are built in, and may be left out."""
        names = self._argument_names
        if unknown := [name for name in kwargs if name not in names[len(args) :]]:
            raise Error(f"preshape: the stage was not traced with the argument {unknown[0]}")
        leaves = pytree.tree_leaves([*args, *(kwargs[name] for name in names if name in kwargs)])
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if len(tensors) != self._input_count:
            raise Error(
                f"preshape: the stage takes {self._input_count} tensors, not {len(tensors)}"
            )
        others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
        if others and others != self._constants:
            raise Error(f"preshape: the stage was traced with {self._constants}, but got {others}")
        return tensors

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._tensors(args, kwargs)
        weights = [self._weight(path, leaf) for path, leaf in self._weights]
        devices = [tensor.device for tensor in (*weights, *inputs)]
        device = next((item for item in devices if item.type != "cpu"), torch.device("cpu"))
        outputs = self._graph[0](device, *weights, *inputs)
        if self._output_spec is None:
            return outputs
        return pytree.tree_unflatten(outputs, self._output_spec)


def _build_graph(program: Any, stage: dict[str, Any], first: bool, last: bool) -> fx.GraphModule:
    """The stage as a function of its device, its weights and what it receives."""
    source = {node.name: node for node in program.graph.nodes}
    copier = _Copier(program.graph_module, _traced_device(program))
    graph, values = copier.graph, copier.values
    for name in (*stage["weights"], *stage["received"]):
        values[source[name]] = graph.placeholder(name)
    received = [values[source[name]] for name in stage["received"]]
    for name, formula in stage["sizes"].items():
        values[source[name]] = _size(graph, formula, received)
    for name in stage["written"]:
        values[source[name]] = graph.call_function(aten.clone.default, (values[source[name]],))

    # C++ numbers the nodes as they are serialised: without getitem, and with the writes last.
    calls = [
        node
        for node in program.graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    ]
    signature = program.graph_signature
    results = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
    writes = [(spec, node) for spec, node in results if spec.kind.name.endswith("_MUTATION")]
    targets = {spec.target or spec.arg.name: spec.arg.name for spec in signature.input_specs}
    # Received tensors are dense, so a view that suited the traced strides may need a copy.
    copier.reshape = not first and not stage["written"]
    for number in stage["nodes"]:
        if number < len(calls):
            copier.copy(calls[number])
        else:
            spec, node = writes[number - len(calls)]
            target = values[source[targets[spec.target]]]
            graph.call_function(_write, (target, copier.value(node)))

    if last:
        kept = [node for spec, node in results if not spec.kind.name.endswith("_MUTATION")]
        outputs = fx.map_arg(tuple(kept), copier.value)
        graph.output(outputs[0] if len(outputs) == 1 else outputs)
    else:
        sent = [copier.value(source[name]) for name in stage["sent"]]
        graph.output(tuple(graph.call_function(aten.contiguous.default, (node,)) for node in sent))
    return fx.GraphModule(copier.attributes, graph)


def _write(target: torch.Tensor, value: torch.Tensor) -> None:
    # As an update of running statistics does, this leaves the version that autograd saved.
    target.data.copy_(value.detach())


def _size(graph: fx.Graph, formula: str, received: list[fx.Node]) -> Any:
    """Adds the nodes of a formula from C++, which holds only integers, arithmetic, min and max."""
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def add(function: Any) -> Any:
        return lambda *arguments: tracer.create_proxy("call_function", function, arguments, {})

    names = {"__builtins__": {}, "min": add(torch.sym_min), "max": add(torch.sym_max)}
    for symbol, tensor, dim in re.findall(r"(in(\d+)_(\d+))", formula):
        names[symbol] = add(aten.sym_size.int)(tracer.proxy(received[int(tensor)]), int(dim))
    size = eval(formula, names)
    return size.node if isinstance(size, fx.Proxy) else size


def _traced_device(program: Any) -> str:
    """The kind of device that the model was on when it was traced."""
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    kinds = [value.device.type for value in values if isinstance(value, torch.Tensor)]
    return next((kind for kind in kinds if kind != "cpu"), "cpu")


class _Copier:
    """Copies nodes into a graph whose first input is the device, in place of the traced one."""

    def __init__(self, owner: fx.GraphModule, traced_device: str) -> None:
        self.owner = owner
        self.traced_device = traced_device
        self.graph = fx.Graph()
        self.device = self.graph.placeholder("stage_device")
        self.values: dict[fx.Node, Any] = {}
        self.attributes: dict[str, Any] = {}
        self.reshape = False

    def value(self, node: fx.Node) -> Any:
        # Items of a result and nested graphs are copied when they are first used.
        if node not in self.values:
            self.copy(node)
        return self.values[node]

    def copy(self, node: fx.Node) -> None:
        if node.op == "placeholder":
            self.values[node] = node.meta["val"]
            return
        if node.op == "get_attr":
            self.attributes[node.target] = operator.attrgetter(node.target)(self.owner)
        if str(node.target).startswith("wrap_with_"):
            self.values[node] = self._copy_region(node)
            return
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), self._argument)
        target = node.target
        if self.reshape and target is aten.view.default:
            target = aten.reshape.default
        self.values[node] = self.graph.create_node(node.op, target, args, kwargs, node.name)

    def _argument(self, item: Any) -> Any:
        if isinstance(item, fx.Node):
            return self.value(item)
        moves = isinstance(item, torch.device) and item.type == self.traced_device
        return self.device if moves else item

    def _copy_region(self, node: fx.Node) -> fx.Node:
        """An autocast or no_grad region, whose graph is given the device too."""
        autocast = str(node.target) == "wrap_with_autocast"
        at = 4 if autocast else 1
        settings, body = list(node.args[:at]), getattr(self.owner, node.args[at].target)
        if autocast and settings[0] == self.traced_device:
            settings[0] = self.graph.call_function(getattr, (self.device, "type"))
        inner = _Copier(body, self.traced_device)
        for item in body.graph.find_nodes(op="placeholder"):
            inner.values[item] = inner.graph.placeholder(item.name)
        for item in body.graph.nodes:
            check = item.target is aten._assert_tensor_metadata.default
            if item.op == "call_function" and not check:
                inner.copy(item)
        inner.graph.output(fx.map_arg(body.graph.output_node().args[0], inner.value))
        name = f"region_{node.name}"
        self.attributes[name] = fx.GraphModule(inner.attributes, inner.graph)
        operands = map(self._argument, node.args[at + 1 :])
        arguments = (*settings, self.graph.get_attr(name), self.device, *operands)
        return self.graph.call_function(node.target, arguments)
