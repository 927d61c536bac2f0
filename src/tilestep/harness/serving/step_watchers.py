"""Watching an engine's steps from inside its worker: the host's time for each, and the experts that each takes."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import fmean, median
from typing import Any
from unittest import mock

from torch import Tensor


class HostTimer(ExitStack):
    """The time that an engine spends in scheduling, preparing, launching and sampling its steps.

    It waits for the card between those calls, and not in them. With several ranks the scheduler is in another
    process, and so is left out.
    """

    def __init__(self, worker: Any, scheduler_class: type) -> None:
        super().__init__()
        self._steps: list[float] = []
        self._seconds = 0.0  # Since the last step was sampled.
        for name in ("schedule", "update_from_output"):
            self._time(scheduler_class, name)
        self._time(worker, "execute_model")
        self._time(worker, "sample_tokens", ends_step=True)

    def _time(self, owner: Any, name: str, ends_step: bool = False) -> None:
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
