"""The tiles of `norm_moe_block`, and what it fetches into the L2 cache ahead of its use."""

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
    # How much of `next_weight` is fetched beside the router, and how much more beside the experts' second product.
    router_mib: int = tile_field(0, 64, power_of_two=False)
    down_mib: int = tile_field(0, 64, power_of_two=False)
    fetches_w2: int = tile_field(0, 1, power_of_two=False)  # Whether the first product's programs ask for w2.
    bulk: int = tile_field(0, 1, power_of_two=False)  # Whether one instruction asks for a program's whole share.


@dataclass(frozen=True)
class NormedShape:
    hidden: int
    experts: int
    tokens: int  # The size class.


def choose_tiles(shape: NormedShape, target: Target) -> NormedTiles:
    """The router has about a program for each core. Several tokens' experts would flush what was fetched."""
    rows = min(next_pow2(ceil_div(shape.experts * shape.tokens, target.cores)), 8)
    rows = max(min(rows, 16384 // next_pow2(shape.hidden)), 1)
    warps, alone = min(max(next_pow2(shape.hidden) // 256, 1), 16), int(shape.tokens == 1)
    return tuned_or(NormedTiles(rows, warps, 4 * alone, 0, alone, 1), TunedKey.of(target.name, "moe-normed", shape))
