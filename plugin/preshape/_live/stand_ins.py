"""Fake CPU tensors in place of a stage's own, since a forked child cannot use a device."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map

from . import attention
from .autocast import DeviceAutocast
from .device_queries import answer_for_device
from .fake_mode import ConstantsStayReal

_CPU = torch.device("cpu")
# These read a tensor's memory without the dispatcher.
_READERS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)


class StandIns(TorchFunctionMode):
    """Redirects every use of the stage's device to the CPU. It changes this process for good."""

    def __init__(self, fakes: Any, constants: ConstantsStayReal, device: torch.device) -> None:
        super().__init__()
        self._fakes, self._constants = fakes, constants
        self._kind = device.type if device.type != "cpu" else None
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        attention.replace_flex_attention()
        answer_for_device(device)
        if self._kind is not None and torch.amp.is_autocast_available(self._kind):
            self._autocast = DeviceAutocast(self._kind)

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
        # Fake tensors take "cpu:0", which torch.device(x.device.type, 0) gives, for another device.
        if isinstance(value, torch.device):
            return _CPU if value.type in (self._kind, "cpu") else value
        if type(value) is str and value != "cpu" and value.partition(":")[0] in (self._kind, "cpu"):
            return _CPU
        return value

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _READERS and self._constants.is_stale(args[0]):
            args = (self.fake(args[0]), *args[1:])
        if self._kind is None:
            if "device" in kwargs:
                kwargs = kwargs | {"device": self._moved(kwargs["device"])}
            return function(*args, **kwargs)
        if function in (getattr(torch.Tensor, self._kind, None), torch.Tensor.pin_memory):
            return self._moved(args[0])
        # A bare index, such as current_device() gives, names the accelerator.
        if type(kwargs.get("device")) is int:
            kwargs = kwargs | {"device": _CPU}
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            args = tuple(_CPU if type(value) is int else value for value in args)
        args, kwargs = tree_map(self._moved, (args, kwargs))
        with attention.cpu_kernels() if function in attention.CHOOSE_A_KERNEL else nullcontext():
            return function(*args, **kwargs)
