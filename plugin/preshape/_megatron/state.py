"""What a forward and a backward change in Megatron, and how priming undoes it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron import core
from megatron.core.pipeline_parallel import schedules
from torch import nn

from .._live import parallel
from .._patches import Patches

# The settings under which a run leaves state that no test has shown to be restored, by that state.
_UNRESTORED = {
    "a history of quantization scales": "fp8 fp4 use_kitchen quant_recipe",
    "CUDA graphs": "cuda_graph_impl enable_cuda_graph external_cuda_graph",
    "offloaded activations": "cpu_offloading fine_grained_activation_offloading moe_paged_stash",
    "queues of weight gradients": "delay_wgrad_compute defer_embedding_wgrad_compute "
    "overlap_dispatch_backward_with_experts_wgrad overlap_moe_expert_parallel_comm",
    "statistics of its own": "mtp_num_layers experimental_attention_variant qk_clip "
    "log_max_attention_logit moe_expert_rank_capacity_factor moe_virtual_expert_load_balance",
    "a record of its routing": "moe_enable_routing_replay",
}


def obstacle(config: Any, modules: Sequence[nn.Module], now: bool, training: bool) -> str:
    """Why `restoring` would not undo a run: in this step if `now`, and else in any."""
    for state, names in _UNRESTORED.items():
        for name in names.split():
            if getattr(config, name, None) not in (None, False, "none"):
                return f"{name} keeps {state}, which preshape cannot put back"
    if getattr(config, "gtp_weight_remat_size", 1) > 1 or parallel.sharded_parameters([*modules]):
        return "the weights are gathered for each forward, which preshape cannot undo"
    for module in modules:
        if hasattr(type(module), "no_sync") and not isinstance(
            module, core.DistributedDataParallel
        ):
            return f"preshape cannot put back the state of {type(module).__name__}"
        if now and vars(module).get("remove_forward_pre_hook_handles"):
            return "overlap_param_gather is gathering the weights in this step's forward"
    if not all(isinstance(state, torch.Tensor) for state in _random_states().values()):
        return "the RNG tracker holds generators for CUDA graphs, which preshape cannot put back"
    # A copy of the gradients would take as much memory as they do.
    if now and training and any(gradient.any() for gradient in _gradient_buffers(modules)):
        return "the gradient buffers are not zero at the start of the step"
    return ""


@contextmanager
def restoring(config: Any, modules: Sequence[nn.Module], training: bool) -> Iterator[None]:
    """Nothing in the block is reduced, timed or logged, and its changes are undone afterwards."""
    with Patches() as patches:
        patches.set(config, "timers", None)
        patches.set(schedules.MoEAuxLossAutoScaler, "main_loss_backward_scale", None)
        # The routers' statistics go to an empty tracker. Its place depends on the version.
        for home, name, empty in (
            ("moe_utils", "_MOE_LAYER_WISE_LOGGING_TRACKER", {}),
            ("moe_logging", "_MOE_METRICS_TRACKER", None),
        ):
            if hasattr(found := sys.modules.get(f"megatron.core.transformer.moe.{home}"), name):
                patches.set(found, name, empty)
        if states := _random_states():
            patches.set(core.tensor_parallel.get_cuda_rng_tracker(), "states_", states)
        for module in modules:
            if isinstance(module, core.DistributedDataParallel):
                for group in module.bucket_groups + module.expert_parallel_bucket_groups:
                    patches.set(group, "is_last_microbatch", False)
            for owner in (module, *filter(torch.is_tensor, module._parameters.values())):
                flags = vars(owner).keys() & {"is_first_microbatch", "grad_added_to_main_grad"}
                patches.update(owner, {name: vars(owner)[name] for name in flags})
        try:
            yield
        finally:
            # In a forward-only step they may hold the last gradients, or have no memory at all.
            for gradient in _gradient_buffers(modules) if training else ():
                gradient.zero_()


def _random_states() -> dict[str, Any]:
    """Asking for the tracker would make one, with settings that the trainer may not want."""
    return dict(getattr(core.tensor_parallel.random._CUDA_RNG_STATE_TRACKER, "states_", {}))


def _gradient_buffers(modules: Sequence[nn.Module]) -> list[torch.Tensor]:
    found = (getattr(p, "main_grad", None) for each in modules for p in each._parameters.values())
    return [gradient for gradient in found if gradient is not None]
