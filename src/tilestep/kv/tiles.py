"""Tiles for the slot kernel: a pure function of the size of the call and the target."""

from dataclasses import dataclass, replace

from tilestep._core.intmath import ceil_div, floor_pow2, next_pow2
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or

SIZES = ("small", "large")


@dataclass(frozen=True)
class SlotTiles(Tiles):
    tokens: int = tile_field(32, 8192)
    samples: int = tile_field(32, 4096)  # Entries of query_start_loc that a program reads in its first load.
    warps: int = tile_field(1, 16)
    windowed: int = tile_field(0, 1)

    def window(self, kernel_block: int) -> int:
        """Table entries that cover a tile of consecutive positions, given the smallest kernel block size."""
        # A run of positions may start mid-block, hence one extra entry.
        return next_pow2(ceil_div(self.tokens, kernel_block) + 1)


def size_of(slots: int, target: Target) -> str:
    return "small" if slots <= target.cores * 512 else "large"


_DEFAULTS = {"small": SlotTiles(128, 128, 4, 0), "large": SlotTiles(512, 128, 4, 0)}


def tuned_key(size: str, target: Target) -> TunedKey:
    return TunedKey(target.name, "slots", f"size={size}")


def choose_tiles(size: str, target: Target) -> SlotTiles:
    if target.ascend:
        # A token's int64 and int32 temporaries, and its share of the widest window, take up to 192 bytes on chip.
        tokens = floor_pow2(target.shared_bytes // 192)
        return replace(_DEFAULTS[size], tokens=tokens if size == "large" else tokens // 8, windowed=1)
    return tuned_or(_DEFAULTS[size], tuned_key(size, target))
