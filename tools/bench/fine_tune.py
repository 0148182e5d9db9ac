"""Fine-tunes SmolLM2-135M with compiled blocks on 2 ranks, on paragraphs of real text.

stock     padded to the maximum, which is all that stock PyTorch can run
preshape  lengths as they come, with a cold cache
dynamic   padded like stock, but with the dynamic kernels that preshape asks for

Every run has one core and an empty compile cache for each rank. Run it from the project's root,
with PYTHONPATH=.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import time
from functools import partial

import preshape
import torch
from ranks import keep_to_one_core, on_ranks, ratios, spread

from examples import hand_split

STEPS, SETTLED = 20, 4


def train(variant: str, args: argparse.Namespace, cache: str) -> list[tuple[float, int]]:
    """For each step: when it ended, and its tokens that are no padding."""
    keep_to_one_core()
    args.pad = variant != "preshape"
    if variant != "stock":
        preshape.enable(cache_dir=cache, varying_dims=[1] if variant == "dynamic" else [])
    began = time.perf_counter()
    steps = hand_split.train(args, torch.device("cpu"))
    return [(time.perf_counter() - began, tokens) for _, tokens in steps]


def main() -> None:
    parser = hand_split.parser()
    parser.description = __doc__
    parser.add_argument("--runs", type=int, default=3)
    parser.set_defaults(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", compile=True, steps=STEPS, microbatch_size=1
    )
    # About half of a padded batch is then padding.
    parser.set_defaults(max_length=176)
    args = parser.parse_args()
    variants = ["preshape", "stock", "dynamic"]
    totals: dict[str, list[float]] = {name: [] for name in variants}
    rates: dict[str, list[float]] = {name: [] for name in variants}
    for run in range(args.runs):
        for name in variants[:: 1 if run % 2 else -1]:
            with tempfile.TemporaryDirectory() as cache:
                ends, tokens = zip(*on_ranks(2, partial(train, name, args, cache))[0], strict=True)
            totals[name].append(ends[-1])
            rates[name].append(sum(tokens[SETTLED:]) / (ends[-1] - ends[SETTLED - 1]))
            seconds = [round(b - a, 1) for a, b in itertools.pairwise((0, *ends))]
            print(f"{name:9} seconds for each step: {seconds}", flush=True)
    room = len(tokens[SETTLED:]) * (args.microbatches or 2) * args.microbatch_size * args.max_length
    print(f"{1 - sum(tokens[SETTLED:]) / room:.0%} of the padded batches is padding")
    for name in variants:
        print(
            f"{name:9} tokens/s {spread(rates[name])}, "
            f"/ stock {ratios(rates[name], rates['stock'])}"
            f"; to step {args.steps} {spread(totals[name])} s, "
            f"stock / this {ratios(totals['stock'], totals[name])}"
        )


if __name__ == "__main__":
    main()
