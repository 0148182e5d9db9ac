"""Lets fake groups be split wherever the job's would be.

When the default group is bound to a device, DeviceMesh splits it instead of making new groups. The
two ways give groups different names, and those names are part of each compiled graph.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from .._patches import Patches

_BACKENDS_THAT_SPLIT = ("nccl", "gloo")


@cache
def install() -> None:
    # This import also registers the fake back end.
    from torch.testing._internal.distributed.fake_pg import FakeProcessGroup

    FakeProcessGroup.supports_splitting = property(
        lambda _: _real_backend().startswith(_BACKENDS_THAT_SPLIT)
    )
    FakeProcessGroup._set_sequence_number_for_group = lambda _: None
    dist.ProcessGroup.split_group = _split
    # With a source, ranks outside a new group would call a method that only NCCL has.
    c10d._get_split_source = lambda *_: None
    make_group = DeviceMesh._init_one_process_group

    def under_the_real_name(*args: Any, **kwargs: Any) -> Any:
        """The mesh splits only if the back end that it wants has the default group's name."""
        with Patches() as patches:
            patches.set(FakeProcessGroup, "name", lambda _: _real_backend())
            return make_group(*args, **kwargs)

    DeviceMesh._init_one_process_group = staticmethod(under_the_real_name)


def _real_backend() -> str:
    """The back end that the job's default group has for its device."""
    if not dist.is_initialized():
        return ""
    device = dist.group.WORLD.bound_device_id or torch.device("cpu")
    return c10d.BackendConfig(dist.get_backend()).get_device_backend_map().get(device.type, "")


def _split(parent: Any, ranks: list[int], *, group_name: str, group_desc: Any, **_: Any) -> Any:
    from torch.testing._internal.distributed.fake_pg import FakeProcessGroup

    if parent.rank() not in ranks:
        return None
    place = ranks.index(parent.rank()), len(ranks)
    group, kind = dist.ProcessGroup(dist.HashStore(), *place), dist.ProcessGroup.BackendType.CUSTOM
    backend = FakeProcessGroup._create_internal(*place)
    group._set_default_backend(kind)
    for device in parent._device_types:
        group._register_backend(device, kind, backend)
    group._set_group_name(group_name)
    group._set_group_desc(group_desc or "undefined")
    return group
