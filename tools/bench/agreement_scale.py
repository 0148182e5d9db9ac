"""Agreement through one real TCPStore. The ranks are SIMULATED: threads with a connection each.

All share this machine's cores, so a round's time is the sum of every rank's work and not, as on a
cluster, the longest.
"""

from __future__ import annotations

import json
import resource
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import pairwise

import torch.distributed as dist
from preshape._native import call
from preshape._runtime.channel import Channel

RANKS, STEPS = 1024, 4
TIMEOUT = timedelta(minutes=5)
TENSOR = {"name": "x", "shape": [1, 4096, 8192], "dtype": "bfloat16"}


def open_agreement(channel: int, depth: int, rank: int, folder: str) -> int:
    ranks = list(range(depth))
    pipeline = {"stage_ranks": ranks, "rank": rank, "members": ranks}
    extra = {"overrides": {"PRESHAPE_CACHE_DIR": folder}, "plan": None}
    return call("agreement_open", channel, json.dumps(pipeline | extra))


def step_of(stages: list[int]) -> str:
    announced = [
        {
            "index": index,
            "given": [{"tensors": [] if index else [TENSOR], "context": ""}],
            "refusal": "",
            "key": {"label": f"stage {index}", "parts": {}},
        }
        for index in stages
    ]
    flags = {"training": True, "microbatches": 8, "shared": False, "primes": False}
    return json.dumps({**flags, "stages": announced})


def agree(channel: Channel, agreement: int, step: str) -> str:
    call("agreement_begin", agreement, step)
    while "verdict" not in (answer := json.loads(call("agreement_next", agreement) or "{}")):
        if "trace" in answer:
            findings = {"inputs": [TENSOR["shape"]], "outputs": [TENSOR], "conditions": []}
            call("agreement_traced", agreement, json.dumps(findings))
        else:
            channel.run()
            call("agreement_absorb", agreement)
    return answer["verdict"]["cache"]


def fill_cache(folder: str) -> None:
    """One rank that holds every stage records what each returns."""
    channel = Channel(dist.HashStore(), [0], 0, TIMEOUT)
    pipeline = {"stage_ranks": [0] * RANKS, "rank": 0, "members": [0], "plan": None}
    text = json.dumps({**pipeline, "overrides": {"PRESHAPE_CACHE_DIR": folder}})
    agree(channel, call("agreement_open", channel.handle, text), step_of(list(range(RANKS))))


def measure(depth: int, folder: str) -> None:
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    marks: list[float] = []
    together = threading.Barrier(RANKS, lambda: marks.append(time.perf_counter()))
    stores = [dist.TCPStore("127.0.0.1", server.port, timeout=TIMEOUT) for _ in range(RANKS)]

    def simulate(rank: int) -> None:
        first, stage = rank - rank % depth, rank % depth
        channel = Channel(stores[rank], list(range(first, first + depth)), stage, TIMEOUT)
        agreement = open_agreement(channel.handle, depth, stage, folder)
        for _ in range(STEPS):
            together.wait()
            assert agree(channel, agreement, step_of([stage])) == "hit"
        together.wait()
        call("agreement_close", agreement)

    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(simulate, range(RANKS)))
    first, *later = (end - start for start, end in pairwise(marks))
    print(
        f"{RANKS // depth:3} pipelines of {depth:4} stages: first agreement {first:.2f} s "
        f"({1e3 * first / RANKS:.2f} ms a rank), later {statistics.median(later):.2f} s, "
        f"{server.num_keys()} keys left",
        flush=True,
    )


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8 * RANKS), most))
    print(f"{RANKS} SIMULATED ranks, one real TCPStore, warm caches")
    with tempfile.TemporaryDirectory() as cache:
        fill_cache(cache)
        for stages in (16, RANKS):
            measure(stages, cache)
