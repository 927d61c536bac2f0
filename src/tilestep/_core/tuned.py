"""Tuned tables: tiles that `tilestep tune` measured, which take the place of the built-in choice."""

import dataclasses
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tilestep._core.files import FileError, expanded, read_json, write_json
from tilestep._core.plans import forget_plans

_FORMAT, _VERSION = "tilestep-tuned", 1
_SPELLINGS = {"card": r"\S(.*\S)?", "kernel": r"[a-z-]+", "shape": r"[a-z_]+=[a-z0-9]+( [a-z_]+=[a-z0-9]+)*"}


@dataclass(frozen=True)
class Tiles:
    """Base of every family's tile choice. Fields are made by `tile_field`, which gives their range."""

    def __post_init__(self) -> None:
        for item in dataclasses.fields(self):
            value, (low, high, power) = getattr(self, item.name), item.metadata["limits"]
            if not low <= value <= high or (power and value & (value - 1)):
                kind = "a power of two " if power else ""
                raise ValueError(f"tile field {item.name} is {value}; expected {kind}from {low} to {high}")


def tile_field(low: int, high: int, *, power_of_two: bool = True) -> Any:
    return field(metadata={"limits": (low, high, power_of_two)})


T = TypeVar("T", bound=Tiles)


class TunedKey(NamedTuple):
    card: str
    kernel: str
    shape: str


@dataclass(frozen=True)
class TunedTable:
    entries: Mapping[TunedKey, Mapping[str, int]] = field(default_factory=dict)
    source: str = "the tuned table"
    checked: set[tuple[str, str]] = field(default_factory=set, compare=False)  # Cards and kernels with sound entries.

    @classmethod
    def read(cls, path: Path) -> "TunedTable":
        rows = read_json(path, _FORMAT, _VERSION).get("entries")
        if not isinstance(rows, list):
            raise FileError(f'{path} is damaged: it has no list of "entries"')
        entries: dict[TunedKey, Mapping[str, int]] = {}
        for number, row in enumerate(rows, 1):
            if not _is_entry(row):
                raise FileError(f"{path} is damaged: entry {number} needs a card, kernel, shape and integer tiles")
            for name, spelling in _SPELLINGS.items():
                if not re.fullmatch(spelling, row[name]):
                    raise FileError(
                        f"{path} is damaged: entry {number} has the {name} {row[name]!r}, which no call has"
                    )
            key = TunedKey(*(row[name] for name in TunedKey._fields))
            if entries.setdefault(key, row["tiles"]) != row["tiles"]:
                raise FileError(f"{path} is damaged: entry {number} repeats an earlier one with other tiles; keep one")
        return cls(entries, str(path))

    def write(self, path: Path) -> None:
        rows = [{**key._asdict(), "tiles": dict(self.entries[key])} for key in sorted(self.entries)]
        write_json(path, _FORMAT, _VERSION, {"entries": rows})


def _is_entry(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and all(isinstance(row.get(name), str) for name in TunedKey._fields)
        and isinstance(row.get("tiles"), dict)
        and all(type(value) is int for value in row["tiles"].values())
    )


_active: TunedTable | None = None


def active_table() -> TunedTable:
    """The table in use: the last one loaded, or else the file that TILESTEP_TUNED names."""
    global _active
    if _active is None:
        path = os.environ.get("TILESTEP_TUNED")
        _active = TunedTable.read(expanded(path)) if path else TunedTable()
    return _active


def use_table(table: TunedTable) -> None:
    global _active
    _active = table
    forget_plans()


def load_tuned(path: str | os.PathLike[str] | None) -> None:
    """Use the tiles in a file from `tilestep tune`, or with None the built-in ones. Call it before warming up."""
    if path is not None and not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str, a Path or None, got {type(path).__name__}")
    use_table(TunedTable() if path is None else TunedTable.read(expanded(path)))


def tuned_or(default: T, key: TunedKey) -> T:
    """The tiles that were tuned for this card, kernel and shape, or else `default`."""
    table = active_table()
    if (key.card, key.kernel) not in table.checked:
        _check_entries(table, default, key)
        table.checked.add((key.card, key.kernel))
    entry = table.entries.get(key)
    return default if entry is None else dataclasses.replace(default, **entry)


def _check_entries(table: TunedTable, default: Tiles, wanted: TunedKey) -> None:
    """All of a kernel's at its first call, so that a wrong one cannot wait for its batch size to come."""
    if (cards := {key.card for key in table.entries}) and wanted.card not in cards:
        others = ", ".join(map(repr, sorted(cards)))
        warnings.warn(f"{table.source} has no tiles for {wanted.card!r}, only for {others}", stacklevel=1)
    for key, entry in table.entries.items():
        try:
            if (key.card, key.kernel) == (wanted.card, wanted.kernel):
                dataclasses.replace(default, **entry)
        except (TypeError, ValueError) as error:
            raise FileError(
                f"{table.source} is damaged: its tiles for {key.kernel} at {key.shape} are wrong ({error})"
            ) from error
