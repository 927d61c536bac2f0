"""Timing a list of calls. Every result is the median, in microseconds a call."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice, pairwise

import torch

from tilestep._core.intmath import ceil_div

Calls = Sequence[Callable[[], object]]

_REPEATS = 7
_CACHE_MULTIPLE = 4
_MAX_ROTATION = 2048
_GRAPH_CALLS = 64  # Enough to hide the cost of launching the graph itself.
_LONG_CALL_US = 200


def rotation_count(device: torch.device, touched_bytes: int) -> int:
    """How many sets of inputs it takes to outsize a GPU's L2 cache several times."""
    if device.type != "cuda":
        return 1
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    return min(ceil_div(_CACHE_MULTIPLE * cache, max(touched_bytes, 1)), _MAX_ROTATION)


def device_time(calls: Calls) -> float:
    """GPU time: the calls are captured in one graph, which is replayed."""
    for call in calls:
        call()
    once = replay_time(calls)
    if len(calls) >= _GRAPH_CALLS or once > _LONG_CALL_US:
        return once
    return replay_time(list(calls) * ceil_div(_GRAPH_CALLS, len(calls)))


def replay_time(calls: Calls) -> float:
    """The time from one graph of exactly these calls, each of which has run before."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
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
        _loop(calls, 1, device)
        once = _loop(calls, 1, device)
        plans[name] = min(max(int(budget / _REPEATS / once), 1), 200), _REPEATS if once < budget else 3
    loops: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(_REPEATS):
        for name, (count, turns) in plans.items():
            if turn < turns:
                loops[name].append(_loop(upcoming[name], count, device))
    return {name: statistics.median(times) * 1e6 for name, times in loops.items()}


def time_calls(calls: Calls, device: torch.device) -> float:
    return device_time(calls) if device.type == "cuda" else wall_times({"": calls}, device)[""]


def host_time(call: Callable[[], object], device: torch.device) -> float:
    """How long one call takes to return, with nothing queued ahead of it. This is one sample, not a median."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def loop_time(calls: Calls, device: torch.device) -> float:
    """Wall time over a fixed number of calls, which collective ones need."""
    return statistics.median([_loop(iter(calls), len(calls), device) for _ in range(4)][1:]) * 1e6


def _loop(calls: Iterator[Callable[[], object]], count: int, device: torch.device) -> float:
    start = time.perf_counter()
    for call in islice(calls, count):
        call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / count
