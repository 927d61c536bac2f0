"""Watching an engine's steps from inside its worker: the host's time, the card's, and the experts taken."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from statistics import fmean, median
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tilestep.harness.serving.busy_time import summarise


class HostTimer(ExitStack):
    """The time that an engine spends in scheduling, preparing, launching and sampling its steps.

    It waits for the card between those calls, and not in them. With several ranks vLLM's scheduler is in another
    process, and so is left out.
    """

    def __init__(self, *methods: tuple[Any, str]) -> None:
        """Time each owner's method of that name. The last one ends a step."""
        super().__init__()
        self._steps: list[float] = []
        self._seconds = 0.0  # Since the last step was sampled.
        for method in methods:
            self._time(*method, ends_step=method is methods[-1])

    def _time(self, owner: Any, name: str, ends_step: bool) -> None:
        method = getattr(owner, name)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **keywords)
            self._seconds += time.perf_counter() - start
            if ends_step:
                self._steps.append(self._seconds)
                self._seconds = 0.0
            return result

        self.enter_context(mock.patch.object(owner, name, timed))

    def median_ms(self) -> float | None:
        return round(1000 * median(self._steps), 3) if self._steps else None


class StepProfile(ExitStack):
    """A profile of the card's kernels, with a mark before each call of `owner`'s method for which `is_step` holds."""

    def __init__(self, owner: Any, name: str, is_step: Callable[[Any], object]) -> None:
        super().__init__()
        method = getattr(owner, name)

        def mark_and_run(step: Any, *arguments: Any, **keywords: Any) -> Any:
            if is_step(step):
                torch.cuda._sleep(0)
            return method(step, *arguments, **keywords)

        torch.cuda.synchronize()
        self.enter_context(mock.patch.object(owner, name, mark_and_run))
        self._profile: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profile.start()

    def stop(self) -> dict[str, Any]:
        """The fields of a `Profile`."""
        torch.cuda.synchronize()
        self.close()
        self._profile.stop()
        # The raw events, since `profile.events()` takes many seconds to build a tree of a few decode steps.
        events = self._profile.profiler.kineto_results.events()
        on_card = [event for event in events if event.device_type().name == "CUDA"]
        return summarise((e.start_ns(), e.duration_ns(), e.name()) for e in on_card if not e.is_user_annotation())


class RouteWatcher(ExitStack):
    """Counts the distinct experts that these routers choose. A replayed graph would not call them, so none is used."""

    def __init__(self, routers: Sequence[Any], graphs: Any) -> None:
        super().__init__()
        self.calls: list[tuple[int, int]] = []
        for router in routers:
            self.callback(router.set_capture_fn, router.capture_fn)
            router.set_capture_fn(self._count)
        if graphs is not None:
            self.enter_context(mock.patch.object(graphs, "_graphs_captured", False))

    def _count(self, ids: Tensor) -> None:
        ids = ids[ids[:, 0] >= 0]  # Padding has no expert.
        self.calls.append((len(ids), len(ids.unique())))


def commonest_step(calls: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """The fields of a `Routing`, from each layer's tokens and distinct experts in each step. A tie takes the larger."""
    if not (sizes := Counter(tokens for tokens, _ in calls)):
        return {}
    tokens = max(sizes, key=lambda size: (sizes[size], size))
    return {"tokens": tokens, "experts": round(fmean(experts for size, experts in calls if size == tokens), 1)}
