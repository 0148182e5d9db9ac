"""Runs preshape's GPU tests on this host, with no network, and writes results.txt.

Needs PyTorch, pytest, transformers, a C++ compiler, CMake and, for NCCL, the CUDA Toolkit. With no
GPU it runs the same on Gloo.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

KIT = Path(__file__).resolve().parent
SOURCE = KIT / "source"
BUILD = SOURCE / "build" / "dev"
Command = list[str | Path]


@dataclass
class Result:
    name: str
    outcome: str
    seconds: float
    output: str

    def line(self) -> str:
        return f"{self.outcome:8} {self.seconds:4.0f} s  {self.name}"


def perform(name: str, command: Command, deadline: float) -> Result:
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command, cwd=SOURCE, stdout=log, stderr=log, start_new_session=True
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


def pytest(gpus: int, *selection: str) -> Command:
    marker = "gpu" if gpus else "without_gpu"
    return [sys.executable, "-m", "pytest", "-v", "-m", marker, *selection]


def cpp_parts(gpus: int) -> dict[str, Command]:
    options = {
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_DISABLE_FIND_PACKAGE_GTest": "ON",
        "PRESHAPE_BUILD_PLUGIN": "OFF",
        "PRESHAPE_BUILD_TESTS": "ON",
        "PRESHAPE_CUDA": "ON" if gpus else "AUTO",
        "PRESHAPE_SOURCES_DIR": KIT / "archives",
        "PRESHAPE_TORCH_ROOT": Path(torch.__file__).parent,
    }
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    return {
        "configure C++": ["cmake", "-B", BUILD, *(f"-D{k}={v}" for k, v in options.items())],
        "build C++": ["cmake", "--build", BUILD, jobs, "--target", "pp_tests", "train"],
        "C++ tests": [BUILD / "bin/pp_tests", f"--gtest_filter={'Nccl' if gpus else 'Gloo'}/*"],
        "C++ example": pytest(gpus, "tests/pp/test_example.py"),
    }


def python_parts(gpus: int) -> dict[str, Command]:
    def tests(words: str) -> Command:
        return pytest(gpus, "tests/plugin/test_devices.py", "-k", words)

    # NCCL lets ranks share a GPU if it takes them for different hosts.
    rank = f'{"NCCL_HOSTID=$RANK " * (gpus == 1)}exec "$0" examples/hand_split.py --pad'
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    trainer = [sys.executable, "-m", *torchrun.split(), "--no-python", "sh", "-c", rank]
    return {
        "Python tests": tests("not (triton or compiled or cuda_graph)"),
        "raw Triton stage": tests("triton"),
        "compiled stage": tests("compiled"),
        "step in a CUDA graph" if gpus else "the CUDA graph's steps, uncaptured": tests("graph"),
        "preshape time": ["preshape", "time", "--runs", "1", "--", *trainer, sys.executable],
    }


def job_parts(gpus: int) -> list[dict[str, Command]]:
    """Each is a lane of its own. With no GPU they would add nothing to `make test`."""
    files = {
        "transformers models, FSDP2 and DDP": "tests/plugin/test_gpu_jobs.py",
        "a large exported model": "tests/plugin/test_large_example.py",
        "preshape warm": "tests/tools/test_warm.py",
    }
    return [{name: pytest(gpus, file)} for name, file in files.items() if gpus]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit for all of it")
    parser.add_argument("--results", type=Path, default=KIT / "results.txt")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    gpus = torch.cuda.device_count()
    where = f"NCCL, on {gpus} x {torch.cuda.get_device_name()}" if gpus else "NO GPU: on Gloo"
    heading = f"{where}; PyTorch {torch.__version__}, Python {sys.version.split()[0]}"
    args.results.write_text(heading)
    print(heading, flush=True)
    os.environ.update(
        PATH=f"{KIT}/site/bin:{os.environ['PATH']}",
        PYTHONPATH=os.pathsep.join(filter(None, [f"{KIT}/site", os.getenv("PYTHONPATH")])),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        # An image may ship PyTorch with no bytecode, which each process would then compile anew.
        PYTHONPYCACHEPREFIX=f"{KIT}/bytecode",
        PYTHONDONTWRITEBYTECODE="",
    )

    def in_turn(parts: dict[str, Command]) -> list[Result]:
        results: list[Result] = []
        for number, (name, command) in enumerate(parts.items()):
            # A part that hangs leaves each later one half a minute.
            results.append(perform(name, command, deadline - 30 * (len(parts) - number - 1)))
        return results

    with ThreadPoolExecutor() as pool:
        lanes = pool.map(in_turn, [python_parts(gpus), cpp_parts(gpus), *job_parts(gpus)])
        results = [result for lane in lanes for result in lane]
    details = [f"\n===== {result.name} =====\n{result.output}" for result in results]
    args.results.write_text("\n".join([heading, *map(Result.line, results), *details]))
    print(f"The details are in {args.results}")
    return int(any(result.outcome != "passed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
