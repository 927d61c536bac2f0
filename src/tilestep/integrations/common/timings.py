"""What a race between our code and an engine's has measured for one kind of layer. The policy draws the verdicts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Lap:
    """Each side's microseconds for one size of step."""

    tokens: int
    is_prefill: bool  # It is false for a layer that treats all tokens alike.
    ours: float
    theirs: float

    def __post_init__(self) -> None:
        if not all(0 < time < math.inf for time in (self.ours, self.theirs)):
            raise ValueError("a time must be positive")

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


@dataclass(frozen=True)
class Timings:
    laps: tuple[Lap, ...]
    is_divisible: bool  # Whether the two sides can share the layer, each taking some sizes.

    def lap_for(self, tokens: int, is_prefill: bool) -> Lap:
        """The smallest one that holds this step, as an engine pads a step to its next graph, or else the largest."""
        alike = [lap for lap in self.laps if lap.is_prefill == is_prefill] or self.laps
        return min(alike, key=lambda lap: (lap.tokens < tokens, abs(lap.tokens - tokens)))

    def __str__(self) -> str:
        return ", ".join(f"{lap.ratio:.2f} at {'a prefill of ' * lap.is_prefill}{lap.tokens}" for lap in self.laps)


def least_favourable(ranks: Iterable[Timings]) -> Timings:
    """For each size, the lap of the rank on which we do worst."""
    ranks = list(ranks)
    laps = sorted((lap for rank in ranks for lap in rank.laps), key=lambda lap: lap.ratio)
    worst = {(lap.is_prefill, lap.tokens): lap for lap in laps}
    return Timings(tuple(worst[size] for size in sorted(worst)), all(rank.is_divisible for rank in ranks))
