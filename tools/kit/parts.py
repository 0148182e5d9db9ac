"""Runs the command of one part of the kit, within a deadline."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

Command = list[str | Path]


@dataclass
class Result:
    name: str
    outcome: str
    seconds: float
    output: str

    def line(self) -> str:
        return f"{self.outcome:8} {self.seconds:4.0f} s  {self.name}"


def perform(
    name: str,
    command: Command,
    deadline: float,
    folder: Path,
    variables: Mapping[str, str] | None = None,
) -> Result:
    began, environment = time.monotonic(), {**os.environ, **(variables or {})}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            outcome = "FAILED"
            log.write(f"{error}\n")
        else:
            try:
                outcome = "FAILED" if process.wait(deadline - began) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "TOO SLOW"
            finally:
                stop(process)
        log.seek(0)
        result = Result(name, outcome, time.monotonic() - began, log.read())
    print(result.line(), flush=True)
    return result


def stop(process: subprocess.Popen[bytes]) -> None:
    """The first signal lets a launcher end the ranks, which it keeps in sessions of their own."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        os.killpg(process.pid, signal.SIGKILL)
