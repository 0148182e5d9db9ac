"""What this process is to rehearse, and its files for the launcher and for the next stage."""

from __future__ import annotations

import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch


@dataclass(frozen=True)
class Task:
    folder: Path
    stage: int
    # The rank of each stage; empty in the process that is to find it.
    layout: list[int]
    # The folder of the stage before.
    upstream: str
    lengths: list[int]
    evaluate: bool
    # Whether the stage is measured for the estimate, and at which lengths beside the first batch.
    measure: bool
    measured_lengths: list[int]
    # Where the caches are filled, if not where the trainer keeps them.
    staging: str
    launcher: int

    def say(self, **event: Any) -> None:
        with (self.folder / "events").open("a") as file:
            file.write(json.dumps(event) + "\n")

    def end(self, **event: Any) -> NoReturn:
        """Kills the command, so that no exit handler or later line of a shell script runs."""
        self.say(**event)
        for group in [*self._outer_groups(), 0]:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        os._exit(1)

    def _outer_groups(self) -> list[int]:
        """The command's other process groups that lead to this one, outermost first. A wrapper
        such as `timeout` puts the trainer in a group of its own."""
        groups: list[int] = []
        process = os.getppid()
        with suppress(OSError):
            while process != self.launcher:
                fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
                groups.insert(0, int(fields[2]))
                process = int(fields[1])
            return [group for group in groups if group not in (0, os.getpgid(0))]
        return []  # The launcher has gone, so these are not the command's.

    def fail(self, cause: str) -> NoReturn:
        self.end(error=cause)

    def hand_on(self, name: str, value: Any) -> None:
        publish(self.folder / name, value)

    def await_turn(self, *_: Any) -> None:
        """The process was started early, so that its imports overlap the stage before it."""
        self._await(self.folder / "turn")

    def _await(self, path: Path) -> Path:
        while not path.exists():
            if not Path(f"/proc/{self.launcher}").exists():
                self.fail("preshape warm has gone")
            time.sleep(0.02)
        return path

    def take_over(self, name: str) -> Any:
        path = self._await(Path(self.upstream, name))
        value = torch.load(path, weights_only=False, mmap=True)
        path.unlink()
        return value


def publish(path: Path, value: Any) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    torch.save(value, draft)
    draft.rename(path)


@cache
def current() -> Task:
    path = Path(os.environ["PRESHAPE_REHEARSAL"])
    return Task(path.parent, **json.loads(path.read_text()))
