"""One worker's races against vLLM, and the cache that spares it those which it has run before."""

import importlib.metadata
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from tilestep._core.files import expanded
from tilestep._core.version import __version__
from tilestep._runtime.tuned import active_table
from tilestep.integrations.common.contest import Contest
from tilestep.integrations.common.policy import Policy
from tilestep.integrations.common.race import race
from tilestep.integrations.common.timings import Timings
from tilestep.integrations.common.timings_cache import Key, TimingsCache
from tilestep.integrations.vllm import sizes, symbols
from tilestep.integrations.vllm.counting import logger
from tilestep.integrations.vllm.settings import Settings

_PACKAGES = ("vllm", "torch", "triton", "flashinfer-python")


class Calibration:
    def __init__(self, engine: Any, device: torch.device, policy: Policy, settings: Settings, shows_bar: bool) -> None:
        self._engine, self._device, self._shows_bar = engine, device, shows_bar
        folder = settings.cache or f"{symbols.CACHE_ROOT.get()}/tilestep"
        self._cache = TimingsCache(expanded(folder) / "calibration", logger)
        self._machine = {
            "card": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "backend": str(policy.backend),
            "tuned": str(sorted((*key, *tiles.items()) for key, tiles in active_table().entries.items())),
            "tilestep": __version__,
        }
        for package in _PACKAGES:
            with suppress(importlib.metadata.PackageNotFoundError):
                self._machine[package] = importlib.metadata.version(package)
        self._found: dict[str, tuple[Key, Timings | None]] = {}  # For each kind, its key and what the cache held.
        self._seconds = 0.0

    def timings(self, contests: Sequence[Contest]) -> Timings | None:
        """This rank's for layers of one kind, or None if there can be no race."""
        first, start = contests[0], time.perf_counter()
        try:
            if (rival := first.rival()) is None or not (steps := sizes.raced(self._engine, first)):
                return None
            key = {**self._machine, "layer": first.title, "rival": rival, "sizes": str([*map(tuple, steps)])}
            self._found[first.title] = key, (cached := self._cache.read(key))
            if cached is not None:
                return Timings(cached.laps, first.is_divisible())
            logger.info("tilestep is racing %s against vLLM at %d sizes", first.title, len(steps))
            with Progress(console=Console(stderr=True), disable=not self._shows_bar) as progress:
                bar = progress.track(steps, description=f"Calibrating {first.name}")
                return Timings(tuple(race(contests, size, self._device) for size in bar), first.is_divisible())
        except Exception as error:  # Either side may fail in any way, if only for want of memory.
            logger.warning("tilestep could not race %s, and serves them untimed: %r", first.title, error, exc_info=True)
            return None
        finally:
            self._seconds += time.perf_counter() - start

    def keep(self, title: str, agreed: Timings) -> None:
        """Store what the ranks have agreed on, so that the next start takes the same verdicts."""
        if title in self._found and agreed != self._found[title][1]:
            self._cache.write(self._found[title][0], agreed)

    def report(self) -> None:
        cached = sum(timings is not None for _, timings in self._found.values())
        message = "tilestep's calibration took %.1f s: it raced %d kinds of layer, and found %d in %s"
        logger.info(message, self._seconds, len(self._found) - cached, cached, self._cache.folder)
