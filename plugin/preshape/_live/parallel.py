"""FSDP2, DDP and tensor parallelism inside a stage. All use of FSDP's private state is here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.distributed.utils import _apply_to_tensors
from torch.nn.parallel import DistributedDataParallel

from .._patches import Patches


def is_replicator(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel)


def unwrap(module: nn.Module) -> nn.Module:
    return module.module if is_replicator(module) else module


def _states(modules: list[nn.Module]) -> dict[nn.Module, Any]:
    return {item: item._get_fsdp_state() for item in modules if isinstance(item, FSDPModule)}


def _groups(modules: list[nn.Module]) -> list[Any]:
    groups: dict[int, Any] = {}
    for state in _states(modules).values():
        held = getattr(state, "_fsdp_param_groups", None)
        for group in [state._fsdp_param_group] if held is None else held:
            if group is not None:
                groups[id(group)] = group
    return list(groups.values())


def sharded_parameters(modules: list[nn.Module]) -> dict[tuple[int, str], Any]:
    """FSDP's record of each parameter that it manages, by module id and name."""
    found = {}
    for group in _groups(modules):
        for record in group.fsdp_params:
            info = record._module_info
            owners = [info.module, *info.shared_modules]
            for owner, name in zip(
                owners, [info.param_name, *info.shared_param_names], strict=True
            ):
                found[id(owner), name] = record
    return found


def _unsharded_spec(record: Any) -> Any:
    return getattr(record, "_unsharded_dtensor_spec", None) or getattr(record, "_tp_spec", None)


def _specs(modules: list[nn.Module]) -> list[Any]:
    """The layouts of the parameters that the forward itself sees spread over a mesh."""
    sharded, specs = sharded_parameters(modules), []
    for module in modules:
        for name, parameter in module._parameters.items():
            if sharded and (id(module), name) in sharded:
                specs.append(_unsharded_spec(sharded[id(module), name]))
            elif type(parameter) is not nn.Parameter and isinstance(parameter, DTensor):
                specs.append(parameter._spec)
    return [spec for spec in specs if spec is not None]


def _meshes(modules: list[nn.Module]) -> list[Any]:
    return list({id(spec.mesh): spec.mesh for spec in _specs(modules)}.values())


def _places(modules: list[nn.Module]) -> list[tuple[Any, Any]]:
    """Each of those meshes, with the dimensions that FSDP gathers, along which ranks are alike."""
    replicated = {
        id(spec.mesh): getattr(record, "_dp_dim_indices", ())
        for record in sharded_parameters(modules).values()
        if (spec := _unsharded_spec(record)) is not None
    }
    return [(mesh, replicated.get(id(mesh), ())) for mesh in _meshes(modules)]


def describe(modules: list[nn.Module]) -> list[str]:
    # Uneven shards make a local output's size depend on the rank's place in the mesh.
    places = {
        f"{mesh.shape}{[at for d, at in enumerate(mesh.get_coordinate() or ()) if d not in alike]}"
        for mesh, alike in _places(modules)
    }
    policies = [
        f"{policy.param_dtype}{policy.output_dtype}{policy.cast_forward_inputs}"
        for policy in (state._mp_policy for state in _states(modules).values())
    ]
    return sorted(places) + policies


def tensor_parallel_ranks(modules: list[nn.Module]) -> list[int]:
    """The ranks that hold other parts of the modules' weights while the forward runs."""
    ranks: set[int] = set()
    for mesh, alike in _places(modules):
        own = enumerate(mesh.get_coordinate() or ())
        ranks.update(
            mesh.mesh[tuple(at if d in alike else slice(None) for d, at in own)].flatten().tolist()
        )
    return sorted(ranks)


def peer_groups(modules: list[nn.Module], training: bool) -> list[dist.ProcessGroup]:
    """The groups in which a step of these modules runs collectives, in an order all ranks share."""
    if training:
        meshes = _meshes(modules) + [group.mesh_info.mesh for group in _groups(modules)]
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        groups += [module.process_group for module in modules if is_replicator(module)]
    else:
        # Ranks that hold whole copies may evaluate without each other.
        split = {
            (spec.mesh, dimension)
            for spec in _specs(modules)
            for dimension, placement in enumerate(spec.placements)
            if not placement.is_replicate()
        }
        split |= {(each.mesh_info.mesh, each.mesh_info.shard_mesh_dim) for each in _groups(modules)}
        groups = [mesh.get_group(dimension) for mesh, dimension in split if dimension is not None]
    groups += [item.process_group for item in modules if isinstance(item, FullyShardedDataParallel)]
    named = {group.group_name: group for group in groups if group.size() > 1}
    return [named[name] for name in sorted(named)]


def obstacle(modules: list[nn.Module]) -> str:
    if any(isinstance(module, FullyShardedDataParallel) for module in modules):
        return "it uses FullyShardedDataParallel, and only fully_shard can be traced"
    return ""


def _cast(dtype: torch.dtype | None, value: Any) -> Any:
    if dtype is None:
        return value
    return _apply_to_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def _cast_inputs(policy: Any, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast(policy.param_dtype if policy.cast_forward_inputs else None, (args, kwargs))


def _cast_output(policy: Any, _module: nn.Module, _args: Any, output: Any) -> Any:
    return _cast(policy.output_dtype, output)


def _owner(hook: Any) -> Any:
    method = inspect.unwrap(hook, stop=lambda function: hasattr(function, "__self__"))
    return getattr(method, "__self__", None)


def emulate_sharding(modules: list[nn.Module], empty: Callable[..., torch.Tensor]) -> None:
    """Replaces FSDP by its casts over whole parameters made by `empty`. It cannot be undone."""
    for module, state in _states(modules).items():
        for hooks, cast in (
            (module._forward_pre_hooks, _cast_inputs),
            (module._forward_hooks, _cast_output),
        ):
            for number, hook in hooks.items():
                if _owner(hook) is state:
                    hooks[number] = partial(cast, state._mp_policy)
    for group in _groups(modules):
        for record in group.fsdp_params:
            sharded = record.sharded_param
            dtype = (sharded.is_floating_point() and record.mp_policy.param_dtype) or sharded.dtype
            whole = empty(record._orig_size, dtype=dtype, device=group.device)
            spec = _unsharded_spec(record)
            if spec is not None and not getattr(record, "is_spmd_types", False):
                whole = DTensor.from_local(
                    whole, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride
                )
            record._setattr_on_modules(nn.Parameter(whole, sharded.requires_grad))


def trained_parameters(modules: list[nn.Module]) -> list[torch.Tensor]:
    """The tensors whose `.grad` an optimizer reads."""
    sharded = sharded_parameters(modules)
    found = {id(record.sharded_param): record.sharded_param for record in sharded.values()}
    for module in modules:
        for name, parameter in module._parameters.items():
            if parameter is not None and (id(module), name) not in sharded:
                found[id(parameter)] = parameter
    return list(found.values())


def register_first_call_hooks(modules: list[nn.Module]) -> None:
    """Adds the state-dict hooks that FSDP would otherwise add in the modules' first forward."""
    for group in _groups(modules):
        group._register_state_dict_hooks()


@contextmanager
def gradients_set_aside(parameters: list[torch.Tensor]) -> Iterator[None]:
    """Whatever happens to these gradients in the block is undone."""
    saved = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, saved, strict=True):
            parameter.grad = gradient


@contextmanager
def as_sharded(modules: list[nn.Module]) -> Iterator[None]:
    """Makes the modules hold FSDP's sharded parameters in the block. FSDP itself sees no change."""
    with ExitStack() as stack:
        for record in (each for group in _groups(modules) for each in group.fsdp_params):
            info = record._module_info
            stack.callback(record._setattr_on_modules, getattr(info.module, info.param_name))
            record._setattr_on_modules(record.sharded_param)
        yield


@contextmanager
def whole_iteration(modules: list[nn.Module], syncs: bool) -> Iterator[None]:
    """Makes one forward and backward complete in itself, so that FSDP keeps nothing.

    DDP prepares to reduce gradients only if it `syncs`, as it does in a probe with a backward pass.
    """
    with Patches() as patches, ExitStack() as stack:
        for group in _groups(modules):
            patches.set(group, "reshard_after_backward", True)
        for module, state in _states(modules).items():
            stack.callback(module.reshard)
            stack.callback(_set_last_backward, state, state._state_ctx.is_last_backward)
        for state in _states(modules).values():
            _set_last_backward(state, True)
        for module in filter(is_replicator, () if syncs else modules):
            stack.enter_context(module.no_sync())
        yield


class _LocalGather:
    """Takes the place of FSDP's all-gather, and repeats this rank's shard."""

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *_: Any, **__: Any
    ) -> None:
        output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.flatten().clone())


def has_wrappers(modules: list[nn.Module]) -> bool:
    """Whether one of the modules is DDP or FSDP1, whose attributes belong to their collectives."""
    return any(isinstance(m, DistributedDataParallel | FullyShardedDataParallel) for m in modules)


def _holds_unreduced_gradients(group: Any) -> bool:
    return group._partial_reduce_output is not None or any(
        getattr(record, "unsharded_accumulated_grad", None) is not None
        or getattr(getattr(record, "_unsharded_param", None), "grad", None) is not None
        for record in group.fsdp_params
    )


def can_run_alone(modules: list[nn.Module]) -> bool:
    """Whether `without_peers` can stand in for all that the wrappers and DTensors exchange."""
    return (
        not has_wrappers(modules)
        and all(mesh.size() == 1 for mesh in _meshes(modules))
        and all(
            hasattr(group, "_all_gather_comm")
            and group._all_gather_result is None
            and (group.is_sharded or group.is_unsharded)
            and not _holds_unreduced_gradients(group)
            for group in _groups(modules)
        )
    )


@contextmanager
def without_peers(modules: list[nn.Module]) -> Iterator[None]:
    """FSDP gathers weights of the right shapes locally. Each group ends as sharded as it began, so
    the real collectives that follow still match those of the peers."""
    with Patches() as patches:
        for group in _groups(modules):
            patches.set(group, "_all_gather_comm", _LocalGather())
            if group.is_unsharded:
                patches.set(group, "reshard", lambda: None)
        yield


def recover(modules: list[nn.Module]) -> None:
    """Resets FSDP and DDP after a forward or a backward that raised, here or on a replica.

    FSDP's own `reset_iter_state` would also reshard, which the peers of a lone run have not done.
    """
    for module in filter(is_replicator, modules):
        module.reducer._reset_state()
    for state in _states(modules).values():
        state._training_state = type(state._training_state).IDLE
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        state._state_ctx.manual_backward_finalization_active = None
        state._modules_to_run_forward.clear()
    for group in _groups(modules):
        group._training_state = type(group._training_state).IDLE
        group._post_forward_indices.clear()
        group._post_backward_pending = False
        if hasattr(group.comm_ctx, "post_forward_order"):
            group.comm_ctx.post_forward_order.clear()
        if group._all_gather_result is not None:
            group.wait_for_unshard()


def _set_last_backward(state: Any, value: bool) -> None:
    state._state_ctx.is_last_backward = value
