"""What `preshape warm` estimates, against real launches of the same trainer on Gloo.

memory     each rank's peak, at a rehearsed length and at two that were not
step       the step's time on 2 ranks, with real compute
sleeping   the same on 8 ranks whose blocks sleep, which simulates a device for each
cut        the suggested cut, against equal layers and against every other cut
overhead   the time that the estimate adds to a rehearsal with Inductor
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forked import commands_for

TRAINER = str(Path(__file__).with_name("estimated_trainer.py"))
PRESHAPE = str(Path(sys.executable).with_name("preshape"))
# The stages that each schedule has on a rank.
SCHEDULES = {"1F1B": 1, "Interleaved1F1B": 2, "ZBVZeroBubble": 2}
# Each model's own options, the lengths that are rehearsed, and those that are launched.
MEMORY_CASES = {
    "dense": ("--attention eager --return-outputs", "32,64,128", "96,128,256"),
    "experts": ("", "32,64,128", "96,128,256"),
    "vocabulary": ("--rows 1", "8,16,32", "24,32,64"),
}


def environment(folder: str) -> dict[str, str]:
    names = {"PRESHAPE_CACHE_DIR": "preshape", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    caches = {name: f"{folder}/{part}" for name, part in names.items()}
    return os.environ | caches | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def rehearse(trainer: list[str], ranks: int, arguments: str, options: str = "") -> Any:
    warm = [PRESHAPE, "warm", "--json", "--world-size", str(ranks), *options.split()]
    with tempfile.TemporaryDirectory() as folder:
        words = [*warm, "--", *trainer, *arguments.split()]
        done = subprocess.run(words, env=environment(folder), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    findings = json.loads(done.stdout)
    if findings["estimate"] and findings["estimate"]["failure"]:
        raise RuntimeError(findings["estimate"]["failure"])
    return findings


def launch(trainer: list[str], ranks: int, arguments: str) -> list[Any]:
    """Returns what each rank printed."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        variables = environment(folder) | {"PRESHAPE": "1", "WORLD_SIZE": str(ranks)}
        variables["RENDEZVOUS"] = f"file://{folder}/rendezvous"
        processes = [
            subprocess.Popen(
                [*trainer, *arguments.split()],
                env=variables | {"RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=log,
            )
            for rank in range(ranks)
        ]
        outputs = [process.communicate()[0] for process in processes]
        if any(process.returncode for process in processes):
            raise RuntimeError(Path(log.name).read_text())
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def equal_blocks(schedule: str, ranks: int, blocks: int) -> str:
    stages = ranks * SCHEDULES[schedule]
    return f"--schedule {schedule} --blocks " + ",".join([str(blocks // stages)] * stages)


def memory_errors(
    trainer: list[str], model: str, schedule: str, shards: int, checkpoint: bool
) -> list[list[float]]:
    """For each rank of the pipeline and each launched length, the estimate's relative error."""
    own, rehearsed, launched = MEMORY_CASES[model]
    job = f"--model {model} {own} {equal_blocks(schedule, 2, 8)} --shards {shards}"
    job += " --checkpoint" * checkpoint
    first = rehearsed.split(",")[0]
    found = rehearse(trainer, 2 * shards, f"{job} --lengths {first}", f"--lengths {rehearsed}")
    real = launch(trainer, 2 * shards, f"{job} --lengths {launched}")
    return [
        [
            max(a + b * length + c * length**2 for a, b, c in rank["formula"]) / peak - 1
            for length, peak in zip(map(int, launched.split(",")), real[rank["rank"]], strict=True)
        ]
        for rank in found["estimate"]["ranks"]
    ]


def memory(trainer: list[str], args: argparse.Namespace) -> None:
    print("Errors on each rank: between the rehearsed lengths, at the longest, and at twice that")
    for case in itertools.product(args.models, args.schedules, args.shards, (False, True)):
        errors = memory_errors(trainer, *case)
        name = f"{case[0]} {case[1]}" + " FSDP" * (case[2] > 1) + " checkpointed" * case[3]
        print(f"{name:46}", " | ".join(" ".join(f"{e:+6.1%}" for e in each) for each in errors))


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def compare_steps(
    trainer: list[str], ranks: int, job: str, name: str, args: argparse.Namespace
) -> None:
    """Each run is a rehearsal and then a launch, whose median step counts."""
    job += f" --timed-steps {args.steps}"
    real, errors = [], []
    for _ in range(args.runs):
        estimated = rehearse(trainer, ranks, job)["estimate"]["step"]["seconds"]
        real.append(statistics.median(each for (each,) in launch(trainer, ranks, job)[0][0]))
        errors.append(estimated / real[-1] - 1)
    print(f"{name:28} real {spread(real, '.3f')} s, error {spread(errors, '+.1%')}")


def step(trainer: list[str], args: argparse.Namespace) -> None:
    sizes = {
        "dense": "--width 256 --inner 688 --lengths 64",
        "experts": "--width 256 --inner 344 --lengths 64",
        "vocabulary": "--inner 4096 --rows 1 --lengths 32",
    }
    for model, schedule in itertools.product(args.models, args.schedules):
        job = f"--model {model} {sizes[model]} {equal_blocks(schedule, 2, 8)}"
        compare_steps(trainer, 2, job, f"{model} {schedule}", args)


def sleeping(trainer: list[str], args: argparse.Namespace) -> None:
    sleeps = " ".join(str(0.020 + 0.004 * (7 * block % 5)) for block in range(16))
    for schedule in args.schedules:
        job = f"{equal_blocks(schedule, 8, 16)} --microbatches 8 --lengths 4 --sleep {sleeps}"
        compare_steps(trainer, 8, job, f"{schedule} (simulated)", args)


def cut(trainer: list[str], args: argparse.Namespace) -> None:
    job = f"--model vocabulary --inner 8192 --rows 1 --microbatches 8 --timed-steps {args.steps}"
    suggested = rehearse(trainer, 2, f"{job} --blocks 6,6")["estimate"]["cut"]
    if suggested is None:
        raise SystemExit("no cut was suggested")
    cuts = " ".join(f"{first},{12 - first}" for first in range(13))
    rounds = launch(trainer, 2, f"{job} --blocks {cuts}")[0][0]
    medians = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for first, seconds in enumerate(medians):
        print(f"{first:2} and {12 - first:2} blocks: {seconds:.3f} s")
    ours = suggested["blocks"][0]
    print(f"suggested {suggested['blocks']}, estimated at {suggested['speedup']:.3f} times as fast")
    best = medians.index(min(medians))
    print("equal / suggested:", spread([each[6] / each[ours] for each in rounds], ".3f"))
    print("suggested / best: ", spread([each[ours] / each[best] for each in rounds], ".3f"))


def overhead(_trainer: list[str], args: argparse.Namespace) -> None:
    """The trainer is started as a user would start it, and the compile cache is empty."""
    job = "--width 256 --inner 688 --lengths 128 --blocks 4,4 --compile --timed-steps 1"
    rehearsals, added = [], []
    for _ in range(args.runs):
        findings = rehearse([sys.executable, TRAINER], 2, job, "--lengths 64:256")
        rehearsals.append(sum(stage["seconds"] for stage in findings["stages"]))
        added.append(findings["seconds"] / rehearsals[-1] - 1)
    print(f"the stages' rehearsals {spread(rehearsals, '.1f')} s, all else {spread(added, '+.1%')}")


def main() -> None:
    benchmarks: dict[str, Callable[[list[str], argparse.Namespace], None]] = {
        each.__name__: each for each in (memory, step, sleeping, cut, overhead)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", choices=benchmarks, nargs="+")
    parser.add_argument("--models", choices=MEMORY_CASES, nargs="+", default=list(MEMORY_CASES))
    parser.add_argument("--schedules", choices=SCHEDULES, nargs="+", default=list(SCHEDULES))
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2], help="FSDP's, for memory")
    parser.add_argument("--steps", type=int, default=5, help="that are timed in a launch")
    parser.add_argument("--runs", type=int, default=3, help="of step, sleeping and overhead")
    args = parser.parse_args()
    with commands_for(TRAINER) as trainer:
        for name in args.benchmarks:
            benchmarks[name](trainer, args)


if __name__ == "__main__":
    main()
