"""Timing calls from a graph or by the clock. Every result is the median, in microseconds a call."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice, pairwise

import torch

Calls = Sequence[Callable[[], object]]

_REPEATS = 7


def replay_time(calls: Calls, stream: torch.cuda.Stream | None = None) -> float:
    """The time from one graph of exactly these calls, each of which has run before."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream() if stream is None else stream
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
        graph.replay()
        for event in events:
            graph.replay()
            event.record()
    torch.cuda.synchronize()
    spans = [start.elapsed_time(end) for start, end in pairwise(events)]
    return statistics.median(spans) * 1e3 / len(calls)


def wall_times(contenders: Mapping[str, Calls], device: torch.device, budget: float = 0.1) -> dict[str, float]:
    """Wall time over loops of plain calls, for about `budget` seconds each.

    The contenders take turns, a loop at a time, so that a host whose speed drifts treats them alike.
    """
    upcoming, plans = {name: cycle(calls) for name, calls in contenders.items()}, {}
    for name, calls in upcoming.items():
        time_loop(calls, 1, device)
        once = time_loop(calls, 1, device)
        plans[name] = min(max(int(budget / _REPEATS / once), 1), 200), _REPEATS if once < budget else 3
    loops: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(_REPEATS):
        for name, (count, turns) in plans.items():
            if turn < turns:
                loops[name].append(time_loop(upcoming[name], count, device))
    return {name: statistics.median(times) * 1e6 for name, times in loops.items()}


def time_loop(calls: Iterator[Callable[[], object]], count: int, device: torch.device) -> float:
    """One sample, in seconds a call."""
    start = time.perf_counter()
    for call in islice(calls, count):
        call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / count
