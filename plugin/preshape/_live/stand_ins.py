"""Fake CPU tensors in place of a stage's own, since a forked child cannot use a device."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map

from .fake_mode import ConstantsStayReal

_CPU = torch.device("cpu")
# These read a tensor's memory without the dispatcher.
_READERS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)


class StandIns(TorchFunctionMode):
    """Sends all that names the device to the CPU. It changes this process for good."""

    def __init__(self, fakes: Any, constants: ConstantsStayReal, device: torch.device) -> None:
        super().__init__()
        self._fakes, self._constants = fakes, constants
        self._kind = device.type if device.type != "cpu" else None
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        if self._kind is not None and torch.amp.is_autocast_available(self._kind):
            self._move_autocast(self._kind)

    @staticmethod
    def _move_autocast(kind: str) -> None:
        torch.set_autocast_enabled("cpu", torch.is_autocast_enabled(kind))
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype(kind))
        start = torch.autocast.__init__

        def on_cpu(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
            start(self, "cpu" if device_type == kind else device_type, *args, **kwargs)

        torch.autocast.__init__ = on_cpu

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_fake(tensor):
            return tensor
        if id(tensor) not in self._made:
            with torch._C.DisableTorchFunction():
                result = self._convert(tensor)
            for name, value in vars(tensor).items():
                vars(result).setdefault(name, value)
            self._made[id(tensor)] = tensor, result
        return self._made[id(tensor)][1]

    def _convert(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != self._kind:
            return self._fakes.from_tensor(tensor, static_shapes=True)
        with self._fakes:
            if is_traceable_wrapper_subclass(tensor):
                names, details = tensor.__tensor_flatten__()
                parts = {name: self._moved(getattr(tensor, name)) for name in names}
                result = tensor.__tensor_unflatten__(parts, details, tensor.shape, tensor.stride())
            else:
                result = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU
                )
            result = result.detach().requires_grad_(tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter):
            result._is_param = True
        return result

    def _moved(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            on_device = not isinstance(value, FakeTensor) and value.device.type == self._kind
            return self.fake(value) if on_device else value
        if isinstance(value, torch.device):
            return _CPU if value.type == self._kind else value
        return _CPU if type(value) is str and value.partition(":")[0] == self._kind else value

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _READERS and self._constants.is_stale(args[0]):
            args = (self.fake(args[0]), *args[1:])
        if self._kind is not None:
            if function is getattr(torch.Tensor, self._kind, None):
                return self._moved(args[0])
            args, kwargs = tree_map(self._moved, (args, kwargs))
        return function(*args, **kwargs)
