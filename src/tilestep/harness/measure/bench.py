"""Measuring a case: check it against the oracle, then time it beside its roofline and its baselines."""

import random
import statistics
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from tilestep.harness.baselines import Baseline, Comparison
from tilestep.harness.cases import Case, Mismatch
from tilestep.harness.families import FAMILIES
from tilestep.harness.measure.timing import Calls, host_time, time_calls, wall_times

OURS = "tilestep"
REPEATED = "same count again"
_NEW_COUNTS = 300
_EAGER_BELOW_US = 50  # A longer kernel hides the host's time.


@dataclass
class Result:
    """One case's times, in microseconds a call: on a GPU from a replayed graph, and elsewhere by the wall clock."""

    family: str
    case: str
    limit: float | None = None
    times: dict[str, float] = field(default_factory=dict)
    eager: dict[str, float] = field(default_factory=dict)  # Wall time of plain calls on a GPU.
    settings: dict[str, str] = field(default_factory=dict)  # What each baseline was fastest with.
    failures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Changing:
    """A case that is cut to a new token count for each call, as an engine's steps are."""

    whole: Case

    @property
    def family(self) -> str:
        return self.whole.family

    @property
    def label(self) -> str:
        return f"{self.whole.label}, changing token counts"


def measure(case: Case | Changing, device: torch.device, backend: str | None = None) -> Result:
    result = Result(case.family, case.label)
    try:
        if isinstance(case, Changing):
            _measure_changing(result, case.whole, device, backend)
        else:
            _measure_fixed(result, case, device, backend)
    except Mismatch as error:
        result.failures[OURS] = str(error)
    return result


def _measure_fixed(result: Result, case: Case, device: torch.device, backend: str | None) -> None:
    comparison = FAMILIES[case.family].compare(case, case.timed_arguments(device, backend))
    probe = comparison.rotation[0]
    pristine = {name: value.clone() for name, value in probe.items() if isinstance(value, Tensor)}
    expected = case.expected(probe)
    case.compare(probe, case.run(probe), expected)
    if comparison.rooflines:
        result.limit = min(time_calls(calls, device) for calls in comparison.rooflines)
    ours = Baseline(OURS, lambda given: partial(case.run, given))
    eager: dict[str, Calls] = {}
    _enter(result, eager, comparison, ours, device)
    for baseline in comparison.baselines:
        for name, value in pristine.items():
            probe[name].copy_(value)
        try:
            want = expected[0] if isinstance(expected, tuple) else expected
            _check_baseline(baseline.bind(probe)(), want, baseline.tolerance)
            _enter(result, eager, comparison, baseline, device)
        except Exception as error:  # Whatever a peer raises, the other entries still count.
            result.failures[f"{baseline.name} {baseline.setting}".strip()] = f"{type(error).__name__}: {error}"
    if any(baseline.setting for baseline in comparison.baselines):
        # A card's clocks drift, and a baseline with several settings was timed several times. So time ours again.
        _enter(result, eager, comparison, ours, device)
    result.eager.update(wall_times(eager, device))


def _measure_changing(result: Result, case: Case, device: torch.device, backend: str | None) -> None:
    """The host's time for a call whose token count is new, beside that of a call whose count was seen a moment ago."""
    whole, most = case.timed_arguments(device, backend), case.tokens
    warm_up = {min(2**power, most) for power in range(most.bit_length() + 1)}
    counts = random.Random(0).sample(sorted(set(range(1, most)) - warm_up), min(_NEW_COUNTS, most // 2))
    for tokens in (*sorted(warm_up, reverse=True), counts[0]):
        shorter, arguments = case.shortened(whole, tokens)
        expected = shorter.expected(arguments)
        shorter.compare(arguments, shorter.run(arguments), expected)

    def time(tokens: int) -> float:
        shorter, arguments = case.shortened(whole, tokens)
        return host_time(partial(shorter.run, arguments), device)

    pairs = [(time(new), time(seen)) for seen, new in pairwise(counts)]
    result.eager = dict(zip((OURS, REPEATED), map(statistics.median, zip(*pairs, strict=True)), strict=True))


def _check_baseline(got: Tensor, want: Tensor, tolerance: float) -> None:
    got = got.to(want.device)
    if want.is_floating_point():
        agrees = bool((got.double() - want).norm() <= tolerance * want.norm())
    else:
        agrees = torch.equal(got, want)
    if not agrees:
        raise Mismatch("its result differs from the oracle's")


def _enter(
    result: Result, eager: dict[str, Calls], comparison: Comparison, baseline: Baseline, device: torch.device
) -> None:
    """Time a baseline, and keep the time of its fastest setting. Its eager calls are left in `eager` for later."""
    on_gpu = device.type == "cuda"
    if on_gpu and (comparison.eager_only or not baseline.graphable):
        eager[baseline.name] = [baseline.bind(given) for given in comparison.rotation[:8]]
        return
    calls = [baseline.bind(given) for given in comparison.rotation]
    time = time_calls(calls, device)
    if time < result.times.get(baseline.name, float("inf")):
        result.times[baseline.name] = time
        if baseline.setting:
            result.settings[baseline.name] = baseline.setting
    if on_gpu and not baseline.setting and result.times[OURS] < _EAGER_BELOW_US:
        eager[baseline.name] = calls
