"""The MoE chooses its grouped matmul's tiles for a batch, and a format adapts them to its weights."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field
from tilestep.formats.matmul.tiles import WantedTiles

# With more weights than this in a projection, one token's experts already keep every core busy for several rounds.
LARGE_MATRIX = 2**22
BLOCK_SIDE = 128  # `moe_prefill_matmul` takes weights whose scales cover square blocks of this side.


@dataclass(frozen=True)
class MoeTiles(Tiles):
    """A matmul tile is `block_n` rows of one expert's weights by `block_m` of its routes, taken `block_k_bytes` a step.

    "Up" is the matmul by w13, and "down" the one by w2. The names are part of the tuned table's format.
    """

    block_m: int = tile_field(8, 256)
    up_block_n: int = tile_field(16, 256)
    up_block_k_bytes: int = tile_field(32, 1024)
    up_warps: int = tile_field(1, 16)
    up_stages: int = tile_field(1, 12, power_of_two=False)
    down_block_n: int = tile_field(16, 256)
    down_block_k_bytes: int = tile_field(32, 1024)
    down_warps: int = tile_field(1, 16)
    down_stages: int = tile_field(1, 12, power_of_two=False)
    # How many tiles of routes run side by side, so that they share one read of their expert's weights.
    group_m: int = tile_field(1, 64)
    # Steps of the second matmul's weights that are loaded while the first matmul is still running.
    prefetch_steps: int = tile_field(0, 8, power_of_two=False)
    # How many times `block_m` may be halved, for a tile that is not full.
    max_halvings: int = tile_field(0, 3, power_of_two=False)
    # Whether to ask L2 to hold the results. Streaming weights otherwise evict them, which cost up to 8 us on an H100.
    keep_in_l2: int = tile_field(0, 1)
    # Whether their reader then drops them from L2, so that they are never written to memory.
    discard_from_l2: int = tile_field(0, 1)

    def of_matmul(self, is_up: bool) -> WantedTiles:
        if is_up:
            return WantedTiles(self.block_m, self.up_block_n, self.up_block_k_bytes, self.up_warps, self.up_stages)
        down = (self.down_block_n, self.down_block_k_bytes, self.down_warps, self.down_stages, self.prefetch_steps)
        return WantedTiles(self.block_m, *down)

    def with_matmuls(self, up: tuple[int, ...], down: tuple[int, ...]) -> "MoeTiles":
        """Return these tiles with another `block_n`, `block_k_bytes`, warps and stages for each matmul."""
        names = [f"{end}_{name}" for end in ("up", "down") for name in ("block_n", "block_k_bytes", "warps", "stages")]
        return replace(self, **dict(zip(names, (*up, *down), strict=True)))

    def for_wgmma(self) -> "MoeTiles":
        """Return tiles of at least 16 routes. With 8, Triton passes over Hopper's wgmma for most weights."""
        return replace(self, block_m=max(self.block_m, 16))

    @property
    def halvings(self) -> int:
        """A tile is halved up to `max_halvings` times, but never below 16 routes."""
        return min(self.max_halvings, max(self.block_m // 16, 1).bit_length() - 1)


@dataclass(frozen=True)
class MoeShape:
    """The tiles depend on these sizes alone."""

    hidden: int
    intermediate: int
    experts: int  # How many the routes are spread over, those of other ranks included.
    top_k: int
    format: str
    bits: int  # Of one weight.
    tokens: int  # The size class.

    @property
    def is_large(self) -> bool:
        return self.hidden * self.intermediate > LARGE_MATRIX

    @property
    def routes_per_expert(self) -> float:
        return self.tokens * self.top_k / self.experts

    def key(self, target: Target) -> TunedKey:
        return TunedKey.of(target.name, "moe", self)


class MatvecLimits(NamedTuple):
    """The matrix-vector kernels are faster than the tiled ones within these limits."""

    hidden_values: int = 4096  # Several tokens may each have this many, over all of their routes.
    weights: int = LARGE_MATRIX  # This counts one projection of one expert.
    top_k: int | None = None
    hidden: int | None = None  # From this hidden size on, several tokens take tiles for experts one block wide.
