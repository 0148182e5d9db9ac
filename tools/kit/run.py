"""Runs preshape's GPU tests on this host, with no network, and writes results.txt.

Needs PyTorch, pytest, transformers, a C++ compiler, CMake and, for NCCL, the CUDA Toolkit. With no
GPU it runs the same on Gloo. With --bench it measures speed instead, and needs no C++ tools but
the compiler that Triton uses.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from bench import Benchmark
from parts import Command, Result, perform

KIT = Path(__file__).resolve().parent
SOURCE = KIT / "source"
BUILD = SOURCE / "build" / "dev"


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
        "autocast and attention kernels in a trace": "tests/plugin/test_device_rules.py",
        "preshape warm": "tests/tools/test_warm.py",
    }
    if importlib.util.find_spec("megatron"):
        files["Megatron-core"] = "tests/megatron_core/test_nccl.py"
    return [{name: pytest(gpus, file)} for name, file in files.items() if gpus]


def run_tests(gpus: int, deadline: float) -> list[Result]:
    def in_turn(parts: dict[str, Command]) -> list[Result]:
        # A part that hangs leaves each later one half a minute.
        return [
            perform(name, command, deadline - 30 * (len(parts) - number), SOURCE)
            for number, (name, command) in enumerate(parts.items(), 1)
        ]

    with ThreadPoolExecutor() as pool:
        lanes = pool.map(in_turn, [python_parts(gpus), cpp_parts(gpus), *job_parts(gpus)])
        return [result for lane in lanes for result in lane]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", action="store_true", help="measure speed, and run no tests")
    parser.add_argument("--minutes", type=float, help="the limit: 7.5, or 8.5 with --bench")
    parser.add_argument("--results", type=Path, default=KIT / "results.txt")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * (args.minutes or (8.5 if args.bench else 7.5))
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
    table = []
    if args.bench:
        with tempfile.TemporaryDirectory() as folder:
            benchmark = Benchmark(Path(folder), deadline)
            benchmark.run()
        results, table = benchmark.results, ["", benchmark.table(gpus > 0), ""]
        print(*table, sep="\n")
    else:
        results = run_tests(gpus, deadline)
    details = [f"\n===== {result.name} =====\n{result.output}" for result in results]
    args.results.write_text("\n".join([heading, *table, *map(Result.line, results), *details]))
    print(f"The details are in {args.results}")
    return int(any(result.outcome != "passed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
