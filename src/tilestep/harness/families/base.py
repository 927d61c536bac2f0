"""What the harness needs of an operator family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles
from tilestep.harness.baselines import Comparison
from tilestep.harness.cases import Arguments, Case

Change = dict[str, int]


@dataclass(frozen=True)
class Search:
    """What `tune` tries for one kernel and size class: a case to time, and the tiles to vary."""

    case: Case
    key: TunedKey
    start: Tiles
    rounds: Sequence[Sequence[Change]]  # Each round tries its changes on the best tiles so far.


@dataclass(frozen=True)
class TuneSizes:
    """The layer that `tune` was asked about. Each family reads its own sizes."""

    dtype: torch.dtype
    dim: int
    width: int
    hidden: int
    intermediate: int
    experts: int  # On all ranks.
    ep: int
    top_k: int
    format: str
    tokens: Sequence[int]
    heads: tuple[int, int, int, int]  # The delta rule's Hk, Hv, K and V.


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    order: int  # Tables and pictures show the families in this order.
    checks: Sequence[Case]  # Small and awkward, and between them on every path of every kernel.
    benchmarks: Callable[[bool, bool], Sequence[Case]]  # Takes whether there is a GPU, and whether to be quick.
    compare: Callable[[Any, Arguments], Comparison]  # Takes a case and its arguments.
    changing: Sequence[Case] = ()  # Timed on the host, with a new token count for each call.
    searches: Callable[[TuneSizes, Target], Sequence[Search]] = lambda sizes, target: ()


def grid(**choices: Sequence[int]) -> list[Change]:
    """Every combination of these values."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
