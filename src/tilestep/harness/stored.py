"""A benchmark run, as it was just measured or as `bench --json` stored it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilestep._core.files import FileError, read_json
from tilestep.harness.bench import OURS, Result
from tilestep.harness.report import FORMAT, UNIT, VERSION

_SHORTEST, _LONGEST = 1e-6, 1e12  # Microseconds.


@dataclass(frozen=True)
class Run:
    device: str  # As `Machine.describe` gives it, such as "cuda:0 (NVIDIA H200)".
    results: list[Result]

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def card(self) -> str:
        return self.device.partition(" (")[2].removesuffix(")") or self.device

    @classmethod
    def read(cls, path: Path) -> "Run":
        content = read_json(path, FORMAT, VERSION)
        machine, rows = content.get("machine"), content.get("results")
        if not isinstance(machine, dict) or not isinstance(machine.get("device"), str):
            raise FileError(f'{path} is damaged: it has no "machine" with a "device"')
        if not isinstance(rows, list) or not rows:
            raise FileError(f'{path} is damaged: it has no list of "results"')
        if (unit := content.get("unit", UNIT)) != UNIT:
            raise FileError(f'{path} has "unit": {unit!r}; expected {UNIT!r}')
        for number, row in enumerate(rows, 1):
            if problem := _problem(row):
                raise FileError(f"{path} is damaged: result {number} {problem}")
        known = Result.__dataclass_fields__
        return cls(machine["device"], [Result(**{key: row[key] for key in known if key in row}) for row in rows])


def _problem(row: Any) -> str | None:
    if not isinstance(row, dict):
        return "is not an object"
    for key, kind in (("family", str), ("case", str), ("times", dict), ("eager", dict), ("failures", dict)):
        if not isinstance(row.get(key), kind):
            return f'has no "{key}" that is {"text" if kind is str else "an object"}'
    if "limit" not in row:
        return 'has no "limit"'
    limits = [] if row["limit"] is None else [("limit", row["limit"])]
    for name, time in (*limits, *row["times"].items(), *row["eager"].items()):
        if type(time) not in (int, float) or not _SHORTEST <= time <= _LONGEST:
            return f'has "{name}": {time!r}; expected a positive number of microseconds'
    if limits and row["times"] and OURS not in row["times"]:
        return f'has a limit, but no time for "{OURS}"'
    return None
