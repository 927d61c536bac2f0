"""Time plain calls of the operators in two source trees, by the host's clock, and exit with 1 if the second costs more.

    mkdir before && git archive REV src | tar -x -C before
    python tools/eager_cost.py before/src src

It uses only public names that every release has. The calls are small, so that a GPU never holds the host up.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

from compare_trees import enter

CALLS, TURNS = 100, 40


@cache
def calls() -> dict[str, Callable[[], object]]:
    import torch

    import tilestep

    device = "cuda" if torch.cuda.is_available() else "cpu"
    floats = partial(torch.randn, dtype=torch.bfloat16, device=device)
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    weight, states, line, starts = floats(2048, 4), floats(8, 3, 2048).transpose(1, 2), ints([1]), ints([0, 64])
    table, positions = ints([list(range(64))] * 4), torch.arange(64, device=device)
    experts = tilestep.ExpertWeights.quantize(floats(16, 512, 512), floats(16, 512, 256))
    moe = {
        f"fused_moe, {tokens} x 4 routes": partial(
            tilestep.fused_moe, floats(tokens, 512), experts, ints([[1, 3, 5, 7]] * tokens), floats(tokens, 4).float()
        )
        for tokens in (1, 32)
    }
    return {
        "causal_conv1d_fn": partial(
            tilestep.causal_conv1d_fn, floats(64, 2048).t(), weight, None, states, starts, line, line > 0
        ),
        "causal_conv1d_update": partial(
            tilestep.causal_conv1d_update, floats(1, 2048), states, weight, None, "silu", line
        ),
        "compute_slot_mapping": partial(tilestep.compute_slot_mapping, table, 16, starts, positions),
        **moe,
    }


def time_calls() -> dict[str, float]:
    """Microseconds a call, in one loop for each operator."""
    import torch

    times = {}
    for name, call in calls().items():
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times[name] = (time.perf_counter() - start) / CALLS * 1e6
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trees", nargs=2, type=Path, metavar="TREE", help="a folder that holds the package")
    parser.add_argument("--limit", type=float, default=1.05, help="the ratio above which a call costs more")
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    old, new = (ProcessPoolExecutor(1, spawn, enter, (tree.resolve(),)) for tree in options.trees)
    with old, new:
        for compiling in [worker.submit(time_calls) for worker in (old, new)]:
            compiling.result()
        turns = [[worker.submit(time_calls).result() for worker in (old, new)] for _ in range(TURNS)]
    ratios = []
    for name in turns[0][0]:
        before, after = (min(turn[tree][name] for turn in turns) for tree in (0, 1))
        ratios.append(after / before)
        print(f"{name}: {before:.1f} -> {after:.1f} us ({ratios[-1]:.2f})")
    return int(max(ratios) > options.limit)


if __name__ == "__main__":
    sys.exit(main())
