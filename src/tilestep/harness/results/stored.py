"""A benchmark run, as it was just measured or as `bench --json` stored it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilestep._core.files import read_json
from tilestep.harness.measure.bench import OURS, Result
from tilestep.harness.results.report import FORMAT, UNIT, VERSION

_SHORTEST, _LONGEST = 1e-6, 1e12  # Microseconds.


@dataclass(frozen=True)
class Run:
    device: str  # As `Machine.describe` gives it, such as "cuda:0 (NVIDIA H200)".
    results: list[Result]
    complete: bool = True  # False if it was stopped before its end.

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def card(self) -> str:
        return self.device.partition(" (")[2].removesuffix(")") or self.device

    @classmethod
    def read(cls, path: Path) -> "Run":
        content, _ = read_json(path, FORMAT, VERSION, _File)
        return cls(content.machine.device, [Result(**vars(row)) for row in content.results], content.complete)


@dataclass
class _Row:
    family: str
    case: str
    limit: float | None
    times: dict[str, float]
    eager: dict[str, float]
    failures: dict[str, Any]
    settings: Any = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.family = self.family.strip().lower()
        limit = {} if self.limit is None else {"limit": self.limit}
        for name, time in (*limit.items(), *self.times.items(), *self.eager.items()):
            if not _SHORTEST <= time <= _LONGEST:
                raise ValueError(f'"{name}" is {time:g}; expected a positive number of microseconds')
        if limit and self.times and OURS not in self.times:
            raise ValueError(f'there is a limit, but no time for "{OURS}"')


@dataclass
class _Machine:
    device: str


@dataclass
class _File:
    machine: _Machine
    results: list[_Row]
    unit: str = UNIT
    complete: bool = True

    def __post_init__(self) -> None:
        if not self.results:
            raise ValueError('its list of "results" is empty')
        if self.unit != UNIT:
            raise ValueError(f'it has "unit": {self.unit!r}; expected {UNIT!r}')
