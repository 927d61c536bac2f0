"""The self-check of a contest, whose two sides are both right only within their rounding.

`SelfCheck` takes nothing that it has not proved. This check runs unasked on every model, so it objects only where it
has shown our side to be wrong.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilestep._core.checks import Unsupported
from tilestep._core.intmath import ceil_div
from tilestep.integrations.common.contest import Contest, Pair, Size

_FEWEST_TOKENS = 32  # A smaller step is drawn several times, so that one token's luck cannot set the median.
_WORST_TO_MEDIAN = 4  # The worst token may be this many times further off than the median one.
# The inputs are of size 1. Smaller results than this may have underflowed on either side, as with dummy weights.
_NEGLIGIBLE = 1e-4


class _OurFault(Exception):
    """Our side has raised its cause."""


class _Figures(NamedTuple):
    median: float
    worst: float
    is_from_plain: bool


def objection(contest: Contest, sizes: Sequence[Size], engine: str, logger: logging.Logger) -> str | None:
    """Why this layer must be left to the engine, if it must. A check that cannot be made is a warning alone."""
    found: dict[Size, _Figures] = {}
    for size in sizes:
        try:
            found[size] = _compare(contest, size)
        except _OurFault as fault:
            logger.warning("tilestep's code has failed in the self-check of %s", contest.title, exc_info=True)
            return f"the self-check failed: tilestep raised {fault.__cause__!r} in {size}"
        except Exception as error:  # The engine's side may fail in any way, and would then be no better choice.
            message = "tilestep's self-check could not compare %s in %s, and goes on without: %r"
            logger.warning(message, contest.title, size, error, exc_info=True)
    if not found:
        return None
    judge = "its PyTorch code" if any(each.is_from_plain for each in found.values()) else engine
    median, worst = contest.tolerance, _WORST_TO_MEDIAN * contest.tolerance
    steps = ", ".join(f"{each.median:.2%} and {each.worst:.2%} in {size}" for size, each in found.items())
    figures = f"median and worst token differ from {judge} by {steps}, where {median:.0%} and {worst:.0%} are allowed"
    if all(each.median <= median and each.worst <= worst for each in found.values()):
        logger.info("tilestep's self-check passed for %s: the %s", contest.title, figures)
        return None
    return f"the self-check failed: tilestep's {figures}"


def _compare(contest: Contest, size: Size) -> _Figures:
    pairs = (contest.pair(size, seed) for seed in range(ceil_div(_FEWEST_TOKENS, size.tokens)))
    runs: list[tuple[list[Tensor], list[Tensor], Tensor]] = []
    is_from_plain = False
    for pair in pairs:
        runs += _passes(pair)
        is_from_plain |= pair.plain is not None
    got, want, ties = zip(*runs, strict=True)
    errors = [_errors(*sides, torch.cat(ties)) for sides in zip(_joined(got), _joined(want), strict=True)]
    if not (errors := [each for each in errors if len(each)]):
        raise ValueError("the engine has no finite result")
    median, worst = (max(statistic(each).item() for each in errors) for statistic in (torch.median, torch.max))
    return _Figures(median, worst, is_from_plain)


def _passes(pair: Pair) -> Iterator[tuple[list[Tensor], list[Tensor], Tensor]]:
    for _ in range(pair.passes):
        try:
            got = _rows(pair.ours)
        except (Unsupported, torch.OutOfMemoryError):  # Neither shows a wrong kernel.
            raise
        except Exception as error:
            raise _OurFault from error
        want = _rows(pair.plain or pair.theirs)
        yield got, want, pair.ties().cpu() if pair.ties else torch.zeros(len(want[0]), dtype=torch.bool, device="cpu")


def _rows(side: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """Copies on the host, since a side may reuse a buffer. They also wait for its kernels, and so for their faults."""
    return [result.flatten(1).to("cpu", copy=True).float() for result in side()]


def _joined(runs: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(each) for each in zip(*runs, strict=True)]


def _errors(got: Tensor, want: Tensor, ties: Tensor) -> Tensor:
    """Each token's relative L2 error. One whose terms happen to cancel is held to the size of a usual token."""
    # Rounding breaks a few ties the other way. If most tokens look tied, the two sides follow different rules.
    kept = want.isfinite().all(1) & (~ties if 2 * ties.sum() <= len(ties) else True)
    distance, size = (got - want)[kept].norm(dim=1), want[kept].norm(dim=1)
    least = max(size.square().mean().sqrt().item(), _NEGLIGIBLE * want.shape[1] ** 0.5)
    return (distance / size.clamp(min=least)).nan_to_num(torch.inf, torch.inf)
