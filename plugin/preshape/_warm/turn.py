"""What the rehearsal of one stage does before and after its steps, whatever the trainer."""

from __future__ import annotations

import json
import re
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._bundle import facts_of
from .._core.links import Links
from . import caches, setting
from .compiled import CompiledGraphs
from .fake_group import Collectives
from .task import current

# Takes the seconds that the stage's rehearsal took, and returns the measurements for the estimate.
Measure = Callable[[float], dict[str, Any]]


def conclude(rehearse: Callable[[], tuple[dict[str, Any], Measure]]) -> NoReturn:
    """Ends the process with the findings that `rehearse` returns, or with its error."""
    setting.begin()
    task, began = current(), time.perf_counter()
    try:
        findings, measure = rehearse()
        if not task.measure:
            task.end(**findings)
        # From here on, a failure or a crash costs only the estimate.
        task.say(**findings)
        taken = measure(time.perf_counter() - began)
        (task.folder / "measurements").write_text(json.dumps(taken))
    except BaseException as error:
        traceback.print_exc()
        task.fail(setting.cause_of(error))
    task.end(measured=True)


def overrides_for(overrides: dict[str, str]) -> dict[str, str]:
    overrides = overrides | {"PRESHAPE_REPORT": "", "PRESHAPE_SAVE_PLAN": ""}
    if staging := current().staging:
        overrides["PRESHAPE_CACHE_DIR"] = f"{staging}/preshape"
    return overrides


def announce(training: bool, length: int | None) -> str:
    """Tells the launcher which step begins, and returns its name."""
    name = ("training" if training else "evaluating") + (f" at length {length}" if length else "")
    current().say(phase=name)
    return name


class Turn:
    def __init__(self, cache_dir: str, device: torch.device) -> None:
        self._cache_dir, self._device = cache_dir, device
        caches.stage_compile_caches()
        caches.allow_changes(cache_dir)
        caches.take_hashes_over()
        self._graphs = CompiledGraphs()
        # No group has another rank to link to.
        alone = Links.of(dist.group.WORLD, [dist.get_rank()])
        alone.timeout = lambda: 3600
        Links.of = lambda *_: alone  # type: ignore[method-assign]

    def start_running(self) -> Collectives:
        self._collectives = Collectives()
        _reset_peak(self._device)
        return self._collectives

    def findings(self) -> dict[str, Any]:
        findings = self._graphs.findings()
        if findings["compiles"]:
            caches.hand_hashes_on()
        return findings | {
            "peak_bytes": _peak(self._device),
            "routes": self._collectives.routes,
            "reduces": self._collectives.reduces,
            "facts": facts_of(self._device.type),
            "homes": caches.homes() | {"preshape": str(Path(self._cache_dir).absolute())},
            "python": sys.executable,
        }


def _reset_peak(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _peak(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0
