"""Readies a trainer's process, when it imports torch, to run with no other rank."""

from __future__ import annotations

import gc
import os
import sys
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._bundle import skip_needless_headers
from .._import_hook import after_import
from .._native import Error
from . import autotuning, caches, fake_group, optimizers
from .task import current

_has_begun = False
# Every schedule that the trainer holds.
schedules: weakref.WeakSet[object] = weakref.WeakSet()


def install() -> None:
    task = current()
    if os.environ.get("TORCHELASTIC_RUN_ID") != "preshape-warm":
        task.fail("the command starts a launcher; give that of one rank, as in: python train.py")
    task.say(alive=True)
    # Most of a short process goes on imports, which collections slow down.
    gc.freeze()
    gc.set_threshold(200_000)
    caches.stage_compile_caches()
    fake_group.install()
    optimizers.install()
    skip_needless_headers()
    after_import("torch.distributed.checkpoint", _keep_checkpoints_local)
    after_import("torch.distributed.pipelining", _note_schedules)
    after_import("torch._inductor.runtime.triton_heuristics", autotuning.make_paths_relative)
    torch.nn.modules.module.register_module_parameter_registration_hook(task.await_turn)
    register_optimizer_step_pre_hook(_refuse_training)
    show = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        # A subprocess of the trainer may be the one that fails, so the launcher reports this only
        # if the whole command ends.
        task.say(exception=cause_of(error))
        show(kind, error, trace)

    sys.excepthook = report


def begin() -> None:
    """The trainer has reached its first step, and will not get control back."""
    global _has_begun
    _has_begun = True
    if len(schedules) > 1 or len(optimizers.made) > 1:
        gc.collect()  # One that the trainer has dropped must not be taken for one that it uses.
    gc.freeze()


def _note_schedules() -> None:
    from .._pipelining import hooks

    hooks.listen(schedules.add)


def cause_of(error: BaseException) -> str:
    # PyTorch wraps what a stage raises in an account of its arguments.
    while error.__cause__ is not None and "failed to run" in str(error).lower():
        error = error.__cause__
    text = str(error).strip().removeprefix("preshape: ").partition("\n")[0]
    text = text if isinstance(error, Error) else f"{type(error).__name__}: {text}"
    return text.encode(errors="replace").decode()


def _refuse_training(optimizer: Any, *_: Any) -> None:
    """A step on zeros only creates the optimizer's state, as loading a checkpoint does."""
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
    local = [getattr(each, "_local_tensor", each) for each in gradients if each is not None]
    if not _has_begun and any(torch.any(gradient != 0) for gradient in local):
        current().fail(
            "the trainer reached an optimizer step with no step of a torch.distributed.pipelining "
            "schedule that has preshape on"
        )


def _keep_checkpoints_local() -> None:
    """A rank can load its own part of a checkpoint. A save would lack the other ranks' parts, so
    nothing is saved."""
    from torch.distributed.checkpoint import Metadata, state_dict_saver, utils

    start = utils._DistWrapper.__init__

    def alone(self: Any, group: Any, use_dist: bool, coordinator_rank: int) -> None:
        start(self, None, False, 0)

    utils._DistWrapper.__init__ = alone
    state_dict_saver._save_state_dict = lambda *_, **__: Metadata({})
