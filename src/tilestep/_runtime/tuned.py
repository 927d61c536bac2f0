"""Tuned tables: tiles that `tilestep tune` measured, which take the place of the built-in choice."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tilestep._core.files import FileError, expanded
from tilestep._core.tuned_file import TunedKey, read_entries, write_entries
from tilestep._runtime.plans import forget_plans


@dataclass(frozen=True)
class Tiles:
    """Base of every family's tile choice. Fields are made by `tile_field`, which gives their range."""

    def __post_init__(self) -> None:
        for item in dataclasses.fields(self):
            value, (low, high, power) = getattr(self, item.name), item.metadata["limits"]
            if not low <= value <= high or (power and value & (value - 1)):
                kind = "a power of two " if power else ""
                raise ValueError(f"tile field {item.name} is {value}; expected {kind}from {low} to {high}")


def tile_field(low: int, high: int, *, power_of_two: bool = True, default: Any = dataclasses.MISSING) -> Any:
    return field(default=default, metadata={"limits": (low, high, power_of_two)})


T = TypeVar("T", bound=Tiles)


@dataclass(frozen=True)
class TunedTable:
    entries: Mapping[TunedKey, Mapping[str, int]] = field(default_factory=dict)
    source: str = "the tuned table"
    checked: set[tuple[str, str]] = field(default_factory=set, compare=False)  # Pairs of a card and a kernel.

    @cached_property
    def folded(self) -> dict[TunedKey, Mapping[str, int]]:
        return {key.folded: tiles for key, tiles in self.entries.items()}

    @classmethod
    def read(cls, path: Path) -> "TunedTable":
        return cls(read_entries(path), str(path))

    def write(self, path: Path) -> None:
        write_entries(path, self.entries)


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
    entry = table.folded.get(key.folded)
    return default if entry is None else dataclasses.replace(default, **entry)


def _check_entries(table: TunedTable, default: Tiles, wanted: TunedKey) -> None:
    """Check all of a kernel's entries at its first call, so that a wrong one cannot lie in wait for its batch size."""
    card = wanted.folded.card
    if table.entries and all(key.card != card for key in table.folded):
        others = ", ".join(map(repr, sorted({key.card for key in table.entries})))
        warnings.warn(f"{table.source} has no tiles for {wanted.card!r}, only for {others}", stacklevel=1)
    for key, entry in table.folded.items():
        try:
            if (key.card, key.kernel) == (card, wanted.kernel):
                dataclasses.replace(default, **entry)
        except (TypeError, ValueError) as error:
            raise FileError(
                f"{table.source} is damaged: its tiles for {key.kernel} at {key.shape} are wrong ({error})"
            ) from error
