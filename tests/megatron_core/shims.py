"""CPU SHIMS, with which the real megatron-core runs on a host that has no GPU.

They redirect its requests for CUDA, and change none of its logic. To run a trainer under them:

    python tests/megatron_core/shims.py examples/megatron_gpt.py
"""

import runpy
import sys
import warnings
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch


def import_megatron() -> None:
    # Old releases name a function that PyTorch has removed.
    vars(torch.jit).setdefault("script", lambda function: function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It misses TransformerEngine and Apex.
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer
        import megatron.core.pipeline_parallel  # noqa: F401


def install(device: str = "cpu") -> None:
    """For good, so only in a rank's own process."""
    import_megatron()
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    # Without TransformerEngine, old releases leave this name undefined.
    vars(moe_utils).setdefault("te_general_gemm", None)
    # It converts only CUDA tensors to the arrays that its all-to-all takes as sizes.
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
        tensor.cpu().numpy() if as_numpy and torch.is_tensor(tensor) else tensor
    )

    def redirected(factory: Any) -> Any:
        @wraps(factory)
        def make(*args: Any, **options: Any) -> Any:
            if options.get("device") == "cuda":
                options["device"] = device
            return factory(*args, **options)

        return make

    for name in ("empty", "zeros", "ones", "tensor", "arange", "full"):
        setattr(torch, name, redirected(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor.to(device)
    stream: SimpleNamespace = SimpleNamespace(record_event=lambda: stream, synchronize=lambda: None)
    vars(torch.cuda).update(
        current_device=lambda: device,
        Stream=lambda *_, **__: stream,
        current_stream=lambda *_: stream,
        stream=lambda _: nullcontext(),
        synchronize=lambda *_: None,
        is_current_stream_capturing=lambda: False,
        get_rng_state=lambda *_: torch.get_rng_state(),
        manual_seed=torch.default_generator.manual_seed,
    )
    # Its RNG tracker then swaps the states of the CPU's generator.
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    random.logging.getLogger(random.__name__).disabled = True


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
