"""The file that `tilestep tune` writes, and its older versions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilestep._core.files import FileError, read_json, write_json

_FORMAT, _VERSION = "tilestep-tuned", 2
_SPELLINGS = {"card": r"\S(.*\S)?", "kernel": r"[a-z-]+", "shape": r"[a-z_]+=[a-z0-9_]+( [a-z_]+=[a-z0-9_]+)*"}

# Version 1 knew the MoE's weights by their element size, and had other names for its tiles.
_VERSION_1_WEIGHTS = {
    "itemsize=1": "format=int8 bits=8",
    "itemsize=2": "format=float bits=16",
    "itemsize=4": "format=float bits=32",
}
_VERSION_1_TILES = {
    "tokens": "block_m",
    "up_rows": "up_block_n",
    "up_depth": "up_block_k_bytes",
    "down_rows": "down_block_n",
    "down_depth": "down_block_k_bytes",
    "group": "group_m",
    "early": "prefetch_steps",
    "narrow": "max_halvings",
    "keep": "keep_in_l2",
    "discard": "discard_from_l2",
}


class TunedKey(NamedTuple):
    card: str
    kernel: str
    shape: str

    @classmethod
    def of(cls, card: str, kernel: str, shape: object) -> "TunedKey":
        """Build the key from `shape`, a dataclass of the sizes that the tiles depend on."""
        return cls(card, kernel, " ".join(f"{name}={value}" for name, value in vars(shape).items()))

    @property
    def folded(self) -> "TunedKey":
        """The key with its card's name in lower case, for comparing. People type that name in any letter case."""
        return self._replace(card=self.card.casefold())


@dataclass
class _Entry:
    card: str
    kernel: str
    shape: str
    tiles: dict[str, int]

    def __post_init__(self) -> None:
        for name, spelling in _SPELLINGS.items():
            if not re.fullmatch(spelling, getattr(self, name)):
                raise ValueError(f"no call has the {name} {getattr(self, name)!r}")


@dataclass
class _File:
    entries: list[_Entry]


def read_entries(path: Path) -> dict[TunedKey, Mapping[str, int]]:
    """The tiles of a file of any version, as the newest version has them."""
    content, version = read_json(path, _FORMAT, _VERSION, _File)
    entries: dict[TunedKey, Mapping[str, int]] = {}
    spellings: dict[TunedKey, TunedKey] = {}
    for number, stored in enumerate(content.entries, 1):
        entry = _from_version_1(stored) if version == 1 else stored
        key = TunedKey(entry.card, entry.kernel, entry.shape)
        if entries.setdefault(spellings.setdefault(key.folded, key), entry.tiles) != entry.tiles:
            raise FileError(f"{path} is damaged: entry {number} repeats an earlier one with other tiles; keep one")
    return entries


def write_entries(path: Path, entries: Mapping[TunedKey, Mapping[str, int]]) -> None:
    rows = [{**key._asdict(), "tiles": dict(entries[key])} for key in sorted(entries)]
    write_json(path, _FORMAT, _VERSION, {"entries": rows})


def _from_version_1(entry: _Entry) -> _Entry:
    if entry.kernel != "moe":
        return entry
    shape = " ".join(_VERSION_1_WEIGHTS.get(part, part) for part in entry.shape.split())
    tiles = {_VERSION_1_TILES.get(name, name): value for name, value in entry.tiles.items()}
    return _Entry(entry.card, entry.kernel, shape, tiles)
