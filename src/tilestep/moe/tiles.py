"""Tiles for the MoE kernels: a pure function of the layer, the batch's size class and the target."""

from dataclasses import dataclass, replace

from tilestep._core.intmath import floor_pow2, next_pow2
from tilestep._core.sizes import at_most
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import Tiles, tile_field, tuned_or
from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.fp8 import Fp8Block
from tilestep.formats.matmul.tiles import WantedTiles

# Batches are classed by the next power of two, and all that are larger than this share its class.
LARGEST_CLASS = 16384
# Up to this many routes, one program groups them by comparing every pair.
PAIRWISE_ROUTES = 64
# Up to this many routes, one program still groups them, with atomics. That saves two launches, about 2 us.
ONE_PROGRAM_ROUTES = 512
# The side of the weights' blocks that `moe_prefill_matmul` takes, and the fewest routes that its tiles hold.
BLOCK_SIDE, PREFILL_BLOCK_M = 128, 64
# With more weights than this in a projection, one token's experts already keep every core busy for several rounds.
LARGE_MATRIX = 2**22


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

    @property
    def halvings(self) -> int:
        """`max_halvings`, but never below a `block_m` of 16."""
        return min(self.max_halvings, max(self.block_m // 16, 1).bit_length() - 1)


@dataclass(frozen=True)
class MoeShape:
    """What the tiles depend on."""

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

    def key(self, target: Target) -> TunedKey:
        return TunedKey.of(target.name, "moe", self)


def size_class(tokens: int) -> int:
    return min(next_pow2(tokens), LARGEST_CLASS)


# A batch of a few routes is bound by latency, a larger one by memory, and a prefill by arithmetic.
_LATENCY = MoeTiles(
    16, 64, 256, 4, 4, 64, 256, 4, 3, group_m=1, prefetch_steps=3, max_halvings=0, keep_in_l2=1, discard_from_l2=0
)
_MEMORY = MoeTiles(
    16, 64, 256, 4, 4, 128, 128, 4, 3, group_m=1, prefetch_steps=0, max_halvings=1, keep_in_l2=1, discard_from_l2=0
)
_WIDE = MoeTiles(
    128, 128, 128, 4, 3, 128, 128, 4, 3, group_m=8, prefetch_steps=0, max_halvings=1, keep_in_l2=0, discard_from_l2=0
)
_ARITHMETIC = MoeTiles(
    128, 256, 128, 8, 4, 256, 128, 8, 4, group_m=8, prefetch_steps=0, max_halvings=1, keep_in_l2=0, discard_from_l2=0
)
_NO_MATRIX_UNITS = MoeTiles(
    16, 64, 128, 4, 2, 64, 128, 4, 2, group_m=8, prefetch_steps=0, max_halvings=0, keep_in_l2=0, discard_from_l2=0
)


def default_tiles(shape: MoeShape, target: Target) -> MoeTiles:
    routes = shape.tokens * shape.top_k
    load = routes / shape.experts  # Routes that an expert gets on average.
    # A tile holds half as many again, so that few experts spill into a second tile and are read twice. Real routing is
    # skewed, so a large batch has busy experts whatever the average.
    block_m = min(
        max(next_pow2(int(1.5 * load)), 16 if shape.tokens < 256 else 32), next_pow2(max(shape.tokens, 16)), 128
    )
    if shape.experts == 1 and not target.ascend:  # A shared expert has few weights, so only small tiles fill the cores.
        block_m = min(block_m, floor_pow2(max(shape.tokens * shape.intermediate // (32 * target.cores), 8) * 2))
    if shape.bits == 32:
        return replace(_NO_MATRIX_UNITS, block_m=min(block_m, 32))
    if routes <= PAIRWISE_ROUTES and block_m == 16:
        if shape.tokens == 1 and target.supports_pdl:
            return replace(_LATENCY, block_m=8)
        return replace(_LATENCY, up_stages=3)
    # On an H100, dropping results saves up to 18 us once there are 4 MB of them, and can cost 1.5 us below that.
    keep_in_l2 = shape.tokens <= 256
    cache = {"keep_in_l2": int(keep_in_l2), "discard_from_l2": int(keep_in_l2 and routes * shape.hidden >= 2**21)}
    if block_m <= 32:
        return replace(_MEMORY, block_m=block_m, **cache)
    if shape.bits == 16 and load >= 256 and block_m == 128 and target.supports_pdl:
        if load >= 1024:
            return replace(_ARITHMETIC, block_m=256, up_block_n=128, down_block_n=128, group_m=4, max_halvings=3)
        return _ARITHMETIC
    group_m = _WIDE.group_m if load > block_m / 2 else 1
    down_stages = 4 if keep_in_l2 and block_m == 64 else _WIDE.down_stages
    return replace(
        _WIDE, block_m=block_m, down_stages=down_stages, group_m=group_m, max_halvings=int(load <= 512), **cache
    )


def _with_matmuls(tiles: MoeTiles, up: tuple[int, ...], down: tuple[int, ...]) -> MoeTiles:
    """Each is a matmul's `block_n`, `block_k_bytes`, warps and stages."""
    names = [f"{side}_{name}" for side in ("up", "down") for name in ("block_n", "block_k_bytes", "warps", "stages")]
    return replace(tiles, **dict(zip(names, (*up, *down), strict=True)))


def _for_four_bits(tiles: MoeTiles, shape: MoeShape) -> MoeTiles:
    """A byte of weights meets four of inputs, and is unpacked to four. Only a step of 128 loads its scales ahead."""
    if tiles.block_m > 32:
        warps = 8 if tiles.block_m > 64 else 4
        return _with_matmuls(tiles, (tiles.up_block_n, 32, warps, 4), (128, 32, warps, 4))
    narrow, wide = (64, 128, 4, 3), (128, 128, 8, 3)
    if tiles.prefetch_steps:
        if shape.is_large:
            return _with_matmuls(replace(tiles, prefetch_steps=0), narrow, narrow)
        return _with_matmuls(tiles, (64, 128, 4, 4), (64, 128, 4, 4))
    if not shape.is_large:
        return _with_matmuls(tiles, narrow, (128, 64, 4, 4))
    if shape.intermediate % 256:  # As in gpt-oss.
        return _with_matmuls(tiles, narrow, narrow)
    return _with_matmuls(tiles, wide if tiles.block_m == 32 else narrow, wide)


def _for_grouped_inputs(tiles: MoeTiles, shape: MoeShape, whole_blocks: bool) -> MoeTiles:
    """A step ends with its group of inputs, and has a sum of its own."""
    if tiles.block_m > 32:
        if not whole_blocks:
            return replace(tiles, block_m=64)
        return replace(tiles, up_warps=8, down_warps=8, up_stages=4, down_stages=3, max_halvings=1, group_m=8)
    if tiles.prefetch_steps:
        return tiles
    up = (64, 256, 4, 3)
    if shape.is_large:
        return _with_matmuls(replace(tiles, group_m=2), up, up)
    if shape.intermediate <= BLOCK_SIDE:  # One step, so a program takes more rows.
        return _with_matmuls(tiles, up, (256, 128, 4, 2))
    return replace(tiles, up_stages=3)


def _for_format(tiles: MoeTiles, shape: MoeShape, whole_blocks: bool) -> MoeTiles:
    """The tiles above are for weights that go straight to a matrix instruction. Other formats need more registers."""
    inputs = FORMATS[shape.format].inputs
    if shape.bits == 8 and not inputs:  # The weights are widened into registers.
        return replace(tiles, block_m=min(max(tiles.block_m, 16), 64))
    if shape.bits == 4 or (inputs and inputs.dtype.is_floating_point):
        tiles = replace(tiles, block_m=max(tiles.block_m, 16))  # With 8 routes, Triton passes over Hopper's wgmma.
    if shape.bits == 4:
        return _for_four_bits(tiles, shape)
    return _for_grouped_inputs(tiles, shape, whole_blocks) if inputs and inputs.group_size else tiles


def has_whole_blocks(format: WeightFormat, hidden: int, intermediate: int, target: Target) -> bool:
    """Whether `moe_prefill_matmul` takes these sizes. It is for the usual FP8 checkpoint, on a large GPU."""
    whole = intermediate % BLOCK_SIDE == 0 and hidden % (2 * BLOCK_SIDE) == 0
    return whole and format == Fp8Block(BLOCK_SIDE, BLOCK_SIDE) and target.shared_bytes > 200_000


def choose_tiles(shape: MoeShape, target: Target, whole_blocks: bool = False) -> MoeTiles:
    tiles = _for_format(default_tiles(shape, target), shape, whole_blocks)
    if target.ascend:  # Only `block_m` applies there. Its matrix core takes 16 rows, and large tiles are known to hang.
        return replace(tiles, block_m=16 if tiles.block_m <= 16 else 64)
    return tuned_or(tiles, shape.key(target))


def prefill_tiles(tiles: MoeTiles, is_up: bool, pairs: int, target: Target) -> tuple[int, int, int]:
    """For `moe_prefill_matmul`: how many of the `pairs` of blocks a program takes, its warps and its stages.

    The second matmul has few steps, so a program takes several pairs, and loads the next while it stores the last.
    """
    each = 1 if is_up else max(count for count in range(1, 5) if pairs % count == 0)
    wanted = tiles.of_matmul(is_up)
    room = target.shared_bytes // BLOCK_SIDE - (2 * tiles.block_m if each > 1 else 0)
    return each, wanted.warps, min(wanted.stages, room // (tiles.block_m + 2 * BLOCK_SIDE))


def max_token_tiles(routes: int, experts: int, tile: int) -> int:
    """The most (expert, token tile) pairs that any routing can need."""
    touched = at_most(routes, experts)
    return touched + (routes - touched) // tile


def row_block(columns: int) -> int:
    """A row up to this long is quantised in one pass."""
    return min(next_pow2(columns), 8192)


def requantize_tiles(routes: int, columns: int, target: Target) -> tuple[int, int, int]:
    """A program's rows, columns and warps.

    With few routes each thread should do little. With many there should be few programs, which cost 1.2 ns each.
    """
    if target.ascend:
        rows = 32  # Narrowing to int8 pads a tile to this many, and takes up to 48 bytes on chip for each element.
        return rows, min(floor_pow2(target.shared_bytes // (48 * rows)), max(next_pow2(columns), 32)), 4
    block = row_block(columns)
    rows, elements_a_warp = (max(4096 // block, 1), 512) if routes > 512 else (1, 128)
    return rows, block, min(max(rows * block // elements_a_warp, 1), 8)


def combine_block(tokens: int, hidden: int, top_k: int, target: Target) -> int:
    if target.ascend:  # Each route's row is double-buffered on chip.
        return min(floor_pow2(target.shared_bytes // (8 * top_k + 32)), max(next_pow2(hidden), 16))
    return 256 if tokens * hidden <= 2**16 else 1024
