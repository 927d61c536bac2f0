"""Timing a list of calls. Every result is the median, in microseconds a call."""

import statistics
import time
from collections.abc import Callable

import torch

from tilestep._core.intmath import ceil_div
from tilestep._runtime.timing import Calls, replay_time, time_loop, wall_times

__all__ = [
    "Calls", "device_time", "host_time", "loop_time", "replay_time", "rotation_count", "time_calls", "wall_times",
]  # fmt: skip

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
    return statistics.median([time_loop(iter(calls), len(calls), device) for _ in range(4)][1:]) * 1e6
