"""The tiles of `norm_moe_block`."""

from dataclasses import dataclass

from tilestep._core.intmath import ceil_div, next_pow2
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or

MAX_TOKENS = 8  # For a larger batch, the router's logits are a matmul of their own.
LONGEST_ROW = 8192


@dataclass(frozen=True)
class NormedTiles(Tiles):
    """The fields' names are part of the tuned table's format."""

    router_rows: int = tile_field(1, 32)
    warps: int = tile_field(1, 16)


@dataclass(frozen=True)
class NormedShape:
    hidden: int
    experts: int
    tokens: int  # The size class.


def choose_tiles(shape: NormedShape, target: Target) -> NormedTiles:
    """The router has about a program for each core."""
    rows = min(next_pow2(ceil_div(shape.experts * shape.tokens, target.cores)), 8)
    rows = max(min(rows, 16384 // next_pow2(shape.hidden)), 1)
    warps = min(max(next_pow2(shape.hidden) // (256 if shape.tokens == 1 else 512), 1), 16)
    return tuned_or(NormedTiles(rows, warps), TunedKey.of(target.name, "moe-normed", shape))
