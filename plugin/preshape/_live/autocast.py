"""Gives the CPU stand-ins of a trace the dtypes that autocast gives on the stage's device.

The CPU and CUDA cast different operators: a norm or a softmax gives float32 only on CUDA. The
dispatcher says which operators the device casts, and the tables here say how. They follow
ATen/autocast_mode.h, whose lists other accelerators use too.
"""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

# The device runs each of its other ATen operators in float32.
_LOWER_PRECISION = """
    _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot
    linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
""".split()  # noqa: SIM905
_WIDEST_INPUT = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
""".split()  # noqa: SIM905
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


class DeviceAutocast:
    """Makes autocast for the CPU and for the device `kind` one setting, with the device's rules.

    They must be one, because models name the device both as "cuda" and as `x.device.type`.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._key = "Autocast" + torch._C._dispatch_key_for_device(kind)
        self._libraries: dict[str, torch.library.Library] = {}
        self._set_enabled, self._set_dtype = torch.set_autocast_enabled, torch.set_autocast_dtype
        torch.set_autocast_enabled = partial(self._set_both, self._enable)
        torch.set_autocast_dtype = partial(self._set_both, self._set_dtype)
        torch.set_autocast_enabled(kind, torch.is_autocast_enabled(kind))
        torch.set_autocast_dtype(kind, torch.get_autocast_dtype(kind))
        start = torch.autocast.__init__

        def start_on_cpu(context: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
            start(context, self._on_cpu(device_type), *args, **kwargs)

        torch.autocast.__init__ = start_on_cpu
        # custom_fwd and register_autocast cast only the tensors on the device that they name.
        for module in (torch.amp.autocast_mode, torch.library, torch._library.custom_ops):
            module._cast = partial(self._cast_inputs, module._cast)

    def _on_cpu(self, kind: str) -> str:
        return "cpu" if kind == self._kind else kind

    def _cast_inputs(self, cast: Any, value: Any, kind: str, dtype: torch.dtype) -> Any:
        return cast(value, self._on_cpu(kind), dtype)

    def _set_both(self, setter: Any, *args: Any) -> None:
        kind, value = args if len(args) == 2 else ("cuda", *args)
        for each in ("cpu", self._kind) if self._on_cpu(kind) == "cpu" else (kind,):
            setter(each, value)

    def _enable(self, kind: str, enabled: bool) -> None:
        if enabled and not self._libraries:
            self._replace_cpu_kernels()
        self._set_enabled(kind, enabled)

    def _replace_cpu_kernels(self) -> None:
        registered = torch._C._dispatch_get_registrations_for_dispatch_key
        on_device = set(registered(self._key))
        # F.interpolate calls these overloads. With symbolic sizes they are decomposed in Python,
        # and so never reach the operators that the device casts.
        upsampling = [name.removeprefix("aten::") for name in on_device if "upsample_" in name]
        on_device |= {
            f"aten::{name}.vec"
            for name in upsampling
            if hasattr(getattr(torch.ops.aten, name, None), "vec")
        }
        for name in on_device.union(registered("AutocastCPU")):
            namespace, _, rest = name.partition("::")
            kernel = torch.library.fallthrough_kernel
            if name in on_device:
                packet, _, overload = rest.partition(".")
                operators = getattr(getattr(torch.ops, namespace), packet)
                operator = getattr(operators, overload or "default")
                operator.py_kernels.pop(torch._C.DispatchKey.AutocastCPU, None)
                kernel = partial(_aten_kernel, operator)
                if namespace != "aten":
                    kernel = partial(_custom_kernel, torch.library.get_kernel(operator, self._key))
            if namespace not in self._libraries:
                self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns that a kernel is overridden.
                self._libraries[namespace].impl(rest, kernel, "AutocastCPU", allow_override=True)


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.dtype != torch.float64


def _aten_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    name = operator.overloadpacket.__name__
    dtypes = {leaf.dtype for leaf in tree_leaves((args, kwargs)) if _is_eligible(leaf)}
    lowers = name in _LOWER_PRECISION or (name in _WIDEST_INPUT and torch.float32 not in dtypes)
    dtype = torch.get_autocast_dtype("cpu") if lowers else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_CPU_KEY):
        # A reduction that is given its result's dtype is left alone.
        if not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            args, kwargs = tree_map(lambda v: v.to(dtype) if _is_eligible(v) else v, (args, kwargs))
        return operator(*args, **kwargs)


def _custom_kernel(device_kernel: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_CPU_KEY):
        return device_kernel.call_boxed(_CPU_KEY, *args, **kwargs)
