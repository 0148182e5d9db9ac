"""Symbolic sizes for one trace, and what the tracer concluded about them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv


class Symbols:
    def __init__(self) -> None:
        self.environment = ShapeEnv(duck_shape=False)
        self._symbols: list[sympy.Symbol] = []
        self._inputs: list[list[int | str]] = []

    def sizes(self, shape: Sequence[int], symbolic: Sequence[int]) -> tuple[Any, ...]:
        """The shape of the next input, with a new symbol for each dimension in `symbolic`."""
        sizes: list[Any] = list(shape)
        names: list[int | str] = list(shape)
        for dimension in symbolic:
            source = ConstantSource(f"size{len(self._symbols)}")
            symbol = self.environment.create_symbol(shape[dimension], source, DimDynamic.DYNAMIC)
            self._symbols.append(symbol)
            names[dimension] = symbol.name
            sizes[dimension] = self.environment.create_symintnode(
                symbol, hint=shape[dimension], source=source
            )
        self._inputs.append(names)
        return tuple(sizes)

    def text(self, size: Any) -> int | str | None:
        """None if the size depends on tensor values."""
        if not isinstance(size, torch.SymInt):
            return size
        expression = size.node.expr
        return sympy.srepr(expression) if self._is_known(expression) else None

    def findings(self) -> dict[str, Any]:
        environment = self.environment
        conditions = [guard.expr for guard in environment.guards]
        conditions += [
            sympy.Eq(symbol, value, evaluate=False)
            for symbol, value in environment.replacements.items()
        ]
        conditions += [
            check.expr
            for checks in environment.deferred_runtime_asserts.values()
            for check in checks
        ]
        ranges = {symbol.name: environment.var_to_range[symbol] for symbol in self._symbols}
        return {
            "inputs": self._inputs,
            "ranges": {
                name: [_bound(bounds.lower), _bound(bounds.upper)]
                for name, bounds in ranges.items()
            },
            # A condition on tensor values is the model's own assertion, and moves no boundary.
            "conditions": sorted(
                {sympy.srepr(item) for item in conditions if self._is_known(item)}
            ),
        }

    def _is_known(self, expression: Any) -> bool:
        return expression.free_symbols <= set(self._symbols)


def _bound(value: Any) -> int | None:
    return int(value) if isinstance(value, sympy.Integer) and abs(value) < 2**63 else None
