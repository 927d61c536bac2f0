"""Measuring a case: check it against the oracle, then time it beside its limit and its rivals."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep.harness.cases.base import Arguments, Case, Mismatch
from tilestep.harness.rivals import conv, moe, slots
from tilestep.harness.rivals.base import Race, Rival
from tilestep.harness.timing import Calls, device_time, wall_time

OURS = "tilestep"
_RACES: dict[str, Any] = {"conv": conv.race, "slots": slots.race, "moe": moe.race}
# Rivals round differently, or skip int8. This only makes sure that they are doing the same job.
_RIVAL_TOLERANCE = 0.1
_EAGER_BELOW_US = 50  # A longer kernel hides the host's time.


@dataclass
class Result:
    """Times are microseconds a call: on a GPU from a replayed graph, and elsewhere by the wall clock."""

    family: str
    case: str
    limit: float | None = None
    times: dict[str, float] = field(default_factory=dict)
    eager: dict[str, float] = field(default_factory=dict)  # Wall time of plain calls on a GPU.
    settings: dict[str, str] = field(default_factory=dict)  # What each rival was fastest with.
    failures: dict[str, str] = field(default_factory=dict)


def race_of(case: Case, arguments: Arguments) -> Race:
    return _RACES[case.family](case, arguments)


def time_calls(calls: Calls, device: torch.device) -> float:
    return device_time(calls) if device.type == "cuda" else wall_time(calls, device)


def measure(case: Case, device: torch.device, backend: str | None = None) -> Result:
    result = Result(case.family, case.label)
    race = race_of(case, case.arguments(device, backend))
    probe = race.rotation[0]
    pristine = {name: value.clone() for name, value in probe.items() if isinstance(value, Tensor)}
    expected = case.expected(probe)
    try:
        case.compare(probe, case.run(probe), expected)
    except Mismatch as error:
        result.failures[OURS] = str(error)
        return result
    if race.limits:
        result.limit = min(time_calls(calls, device) for calls in race.limits)
    ours = Rival(OURS, lambda given: partial(case.run, given))
    _enter(result, race, ours, device)
    for rival in race.rivals:
        for name, value in pristine.items():
            probe[name].copy_(value)
        try:
            _check_rival(rival.bind(probe)(), expected[0] if isinstance(expected, tuple) else expected)
            _enter(result, race, rival, device)
        except Exception as error:  # Whatever a peer raises, the other entries still count.
            result.failures[f"{rival.name} {rival.setting}".strip()] = f"{type(error).__name__}: {error}"
    if any(rival.setting for rival in race.rivals):
        # The best of a rival's settings gets several draws of the card's drifting clocks. We take a second one.
        _enter(result, race, ours, device)
    return result


def _check_rival(got: Tensor, want: Tensor) -> None:
    got = got.to(want.device)
    if want.is_floating_point():
        agrees = bool((got.double() - want).norm() <= _RIVAL_TOLERANCE * want.norm())
    else:
        agrees = torch.equal(got, want)
    if not agrees:
        raise Mismatch("its result differs from the oracle's")


def _enter(result: Result, race: Race, rival: Rival, device: torch.device) -> None:
    """Time a rival, and record it unless another of its settings was faster."""
    on_gpu = device.type == "cuda"
    if on_gpu and (race.eager_only or not rival.graphable):
        result.eager[rival.name] = wall_time([rival.bind(given) for given in race.rotation[:8]], device)
        return
    calls = [rival.bind(given) for given in race.rotation]
    time = time_calls(calls, device)
    if time < result.times.get(rival.name, float("inf")):
        result.times[rival.name] = time
        if rival.setting:
            result.settings[rival.name] = rival.setting
    if on_gpu and not rival.setting and result.times[OURS] < _EAGER_BELOW_US:
        result.eager[rival.name] = wall_time(calls, device)
