"""Searching for tiles. Each candidate runs in a child process, since a large tile can hang a device."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilestep._core.files import has_content
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.tuned import TunedTable, use_table
from tilestep.harness.cases import Case, poisoned_allocations
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.base import Change, Search
from tilestep.harness.measure.machine import Machine
from tilestep.harness.measure.processes import JobFailed
from tilestep.harness.measure.timing import time_calls

_WORTHWHILE = 0.99  # A smaller gain is noise.


@dataclass
class Outcome:
    tiles: Change
    before: float
    after: float
    rejected: list[str] = field(default_factory=list)


def run_search(search: Search, machine: Machine, trial: Callable[..., float], tried: Callable[[], None]) -> Outcome:
    """Find the fastest tiles. `trial` is `time_candidate` in a `Worker`, and `tried` is called for each candidate."""
    time = partial(trial, search.case, machine, search.key)
    start = asdict(search.start)
    try:
        before = time(start)
    except JobFailed as error:
        raise ValueError(f"cannot tune {search.case.label}: the starting tiles failed ({error})") from error
    tried()
    outcome, seen = Outcome(start, before, before), [start]
    for changes in search.rounds:
        for candidate in [{**outcome.tiles, **change} for change in changes]:
            if candidate not in seen:
                seen.append(candidate)
                try:
                    taken = time(candidate)
                    if taken < outcome.after * _WORTHWHILE:
                        outcome.tiles, outcome.after = candidate, taken
                except JobFailed as error:
                    outcome.rejected.append(f"{candidate}: {error}")
            tried()
    return outcome


def store(path: Path, key: TunedKey, tiles: Change) -> None:
    """Add one entry to a table, keeping those that it has."""
    kept = {other: entry for other, entry in existing(path).entries.items() if other.folded != key.folded}
    TunedTable({**kept, key: tiles}).write(path)


def existing(path: Path) -> TunedTable:
    return TunedTable.read(path) if has_content(path) else TunedTable()


_prepared: list[Any] = []  # The child's current case, its inputs and its answer.


def time_candidate(case: Case, machine: Machine, key: TunedKey, tiles: Change) -> float:
    """Check the case with these tiles, then time it."""
    if machine.device.type == "cuda":
        torch.cuda.set_device(machine.device)
    use_table(TunedTable({key: tiles}))
    if not _prepared or _prepared[0] != case:
        _prepared.clear()
        arguments = case.timed_arguments(machine.device, machine.backend)
        expected = case.expected(arguments)
        _prepared.extend((case, arguments, expected, FAMILIES[case.family].compare(case, arguments).rotation))
    _, arguments, expected, rotation = _prepared
    fresh = {name: value.clone() if isinstance(value, Tensor) else value for name, value in arguments.items()}
    with poisoned_allocations():
        result = case.run(fresh)
    case.compare(fresh, result, expected)
    return time_calls([partial(case.run, given) for given in rotation], machine.device)
