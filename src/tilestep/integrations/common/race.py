"""Timing the two sides of a contest."""

from collections.abc import Sequence
from functools import cache
from itertools import cycle, islice

import torch

from tilestep._runtime.timing import replay_time, wall_times
from tilestep.integrations.common.contest import Contest, Size
from tilestep.integrations.common.timings import Lap

# Small steps take turns among several layers and inputs, or their weights would stay in the card's cache.
_MOST_DRAWS, _DRAWN_TOKENS = 8, 256
_CALLS_IN_A_GRAPH = 16
_ROUNDS = 2  # The sides alternate, since the card's clock may still be rising.


def race(contests: Sequence[Contest], size: Size, device: torch.device) -> Lap:
    """The contests are layers of one kind. A size that the engine runs from a graph is timed from one."""
    draws = max(1, min(_MOST_DRAWS, _DRAWN_TOKENS // size.tokens))
    pairs = [contest.pair(size, seed) for seed, contest in zip(range(draws), cycle(contests))]
    sides = {"ours": [pair.ours for pair in pairs], "theirs": [pair.theirs for pair in pairs]}
    for call in (*sides["ours"], *sides["theirs"]):  # This compiles, and lets each side allocate what it keeps.
        call()
    if not size.is_captured:
        return Lap(size.tokens, size.is_prefill, **wall_times(sides, device))
    graphs = [list(islice(cycle(calls), _CALLS_IN_A_GRAPH)) for calls in sides.values()]
    rounds = [[replay_time(calls, _stream(device)) for calls in graphs] for _ in range(_ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return Lap(size.tokens, size.is_prefill, ours, theirs)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has ever run on."""
    return torch.cuda.Stream(device)
