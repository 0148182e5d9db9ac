"""The dispatch mode under which a live stage is traced, on top of PyTorch's fake tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

_REAL_ELEMENTS = 1 << 16
_SYMBOLIC = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


@dataclass(frozen=True)
class Address:
    """A fake's data_ptr(). It can be compared and checked for alignment, but it is no integer, so a
    kernel that bypasses the dispatcher fails before it can write through a null pointer.
    """

    storage: int
    offset: Any

    @staticmethod
    def of(tensor: torch.Tensor) -> Address:
        return Address(_storage(tensor), tensor.storage_offset() * tensor.element_size())

    def __mod__(self, alignment: int) -> Any:
        return self.offset % alignment


class ConstantsStayReal(TorchDispatchMode):
    """Runs an operator for real if it is small and depends on neither inputs nor weights.

    Models branch on such values, as on positions and lengths. One that a fake or a collective has
    written to is no longer known.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # By storage. Holding the tensors keeps the addresses from being reused.
        self._made: dict[int, torch.Tensor] = {}
        self._stale: dict[int, torch.Tensor] = {}

    def is_stale(self, tensor: torch.Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and self.was_written(tensor)

    def was_written(self, tensor: torch.Tensor) -> bool:
        tensor = getattr(tensor, "_local_tensor", tensor)
        return (
            not is_traceable_wrapper_subclass_type(type(tensor)) and _storage(tensor) in self._stale
        )

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **kwargs)
        if any(is_traceable_wrapper_subclass_type(kind) for kind in types):
            return NotImplemented
        if operator._schema.name == "aten::_grouped_mm" and args[0].dtype != torch.bfloat16:
            # The meta kernel takes only bfloat16, though real kernels take more.
            result = operator(args[0].bfloat16(), args[1].bfloat16(), *args[2:3])
            return result.to(kwargs.get("out_dtype") or args[0].dtype)
        if operator.namespace == "c10d":
            tensors = [item for item in tree_leaves(args) if isinstance(item, torch.Tensor)]
            self._stale.update((_storage(tensor), tensor) for tensor in tensors)
            for tensor in tensors:
                if isinstance(tensor, FakeTensor):
                    tensor.constant = None
            return operator(*args, **kwargs)
        mutable = operator._schema.is_mutable
        if types and not mutable:
            return operator(*args, **kwargs)

        written = self._written(operator, args, kwargs) if mutable else []
        if self._is_constant(operator, args, kwargs, written):
            if written or operator is torch.ops.aten.lift_fresh.default:
                return self._run_for_real(operator, args, kwargs)
            try:
                fake = operator(*args, **kwargs)
            except torch._subclasses.fake_tensor.UnsupportedOperatorException:
                return self._run_for_real(operator, args, kwargs)
            sizes = [t.numel() for t in tree_leaves(fake) if isinstance(t, torch.Tensor)]
            if all(not isinstance(size, int) or size <= _REAL_ELEMENTS for size in sizes):
                return self._run_for_real(operator, args, kwargs)
            return fake
        self._stale.update((_storage(tensor), tensor) for tensor in written)
        return operator(*args, **kwargs)

    @staticmethod
    def _written(operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        values = [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(operator._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]

    def _is_constant(self, operator: Any, args: Any, kwargs: Any, written: list[Any]) -> bool:
        if (
            operator.namespace != "aten"
            or "empty" in operator._schema.name
            or torch.Tag.nondeterministic_seeded in operator.tags
            or any(_storage(tensor) not in self._made for tensor in written)
        ):
            return False
        return not any(
            isinstance(value, _SYMBOLIC)
            or (isinstance(value, torch.Tensor) and _storage(value) in self._stale)
            for value in tree_leaves((args, kwargs))
        )

    def _run_for_real(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with unset_fake_temporarily():
            result = operator(*args, **kwargs)
        if not operator.is_view or operator is torch.ops.aten.lift_fresh.default:
            tensors = [value for value in tree_leaves(result) if isinstance(value, torch.Tensor)]
            self._made.update((_storage(tensor), tensor) for tensor in tensors)
        return result
