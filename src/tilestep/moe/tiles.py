"""The MoE's tiles are a pure function of the layer, the batch's size class and the target."""

from dataclasses import replace

from tilestep._core.intmath import floor_pow2, next_pow2
from tilestep._core.sizes import at_most
from tilestep._runtime.target import Target
from tilestep._runtime.tuned import tuned_or
from tilestep.formats import FORMATS
from tilestep.formats.base import WeightFormat
from tilestep.formats.matmul.moe_tiles import BLOCK_SIDE, MoeShape, MoeTiles

# Batches are classed by the next power of two, and all that are larger than this share its class.
LARGEST_CLASS = 16384
# Up to this many routes, one program groups them by comparing every pair.
PAIRWISE_ROUTES = 64
# Up to this many routes, one program still groups them, with atomics. That saves two launches, about 2 us.
ONE_PROGRAM_ROUTES = 512
PREFILL_BLOCK_M = 64  # A tile of `moe_prefill_matmul` holds at least this many routes.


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


def default_tiles(shape: MoeShape, target: Target) -> MoeTiles:
    """Return the tiles for weights that go straight to a matrix instruction. A format may then adapt them."""
    routes, load = shape.tokens * shape.top_k, shape.routes_per_expert
    # A tile holds half as many again, so that few experts spill into a second tile and are read twice. Real routing is
    # skewed, so a large batch has busy experts whatever the average.
    block_m = min(
        max(next_pow2(int(1.5 * load)), 16 if shape.tokens < 256 else 32), next_pow2(max(shape.tokens, 16)), 128
    )
    if shape.experts == 1 and not target.ascend:  # A shared expert has few weights, so only small tiles fill the cores.
        block_m = min(block_m, floor_pow2(max(shape.tokens * shape.intermediate // (32 * target.cores), 8) * 2))
    if routes <= PAIRWISE_ROUTES and block_m == 16:
        if shape.tokens == 1 and target.supports_pdl:
            return replace(_LATENCY, block_m=8)
        return replace(_LATENCY, up_stages=3)
    # On an H100, dropping results saves up to 18 us once there are 4 MB of them, and can cost 1.5 us below that.
    keep_in_l2 = shape.tokens <= 256
    cache = {"keep_in_l2": int(keep_in_l2), "discard_from_l2": int(keep_in_l2 and routes * shape.hidden >= 2**21)}
    if block_m <= 32:
        return replace(_MEMORY, block_m=block_m, **cache)
    group_m = _WIDE.group_m if load > block_m / 2 else 1
    down_stages = 4 if keep_in_l2 and block_m == 64 else _WIDE.down_stages
    return replace(
        _WIDE, block_m=block_m, down_stages=down_stages, group_m=group_m, max_halvings=int(load <= 512), **cache
    )


def has_whole_blocks(format: WeightFormat, hidden: int, intermediate: int, target: Target) -> bool:
    """Return whether `moe_prefill_matmul` takes these sizes. It is for the usual FP8 checkpoint, on a large GPU."""
    whole = intermediate % BLOCK_SIDE == 0 and hidden % (2 * BLOCK_SIDE) == 0
    return whole and format.has_prefill_matmul and target.is_large


def choose_tiles(shape: MoeShape, target: Target, whole_blocks: bool = False) -> MoeTiles:
    tiles = FORMATS[shape.format].moe_tiles(default_tiles(shape, target), shape, target, whole_blocks)
    if target.ascend:  # Only `block_m` applies there. Its matrix core takes 16 rows, and large tiles are known to hang.
        return replace(tiles, block_m=16 if tiles.block_m <= 16 else 64)
    return tuned_or(tiles, shape.key(target))


def prefill_tiles(tiles: MoeTiles, is_up: bool, pairs: int, target: Target) -> tuple[int, int, int]:
    """Return how many of the `pairs` of blocks a program of `moe_prefill_matmul` takes, its warps and its stages.

    The second matmul has few steps, so a program takes several pairs, and loads the next while it stores the last.
    """
    each = 1 if is_up else max(count for count in range(1, 5) if pairs % count == 0)
    wanted = tiles.of_matmul(is_up)
    room = target.shared_bytes // BLOCK_SIDE - (2 * tiles.block_m if each > 1 else 0)
    return each, wanted.warps, min(wanted.stages, room // (tiles.block_m + 2 * BLOCK_SIDE))


def max_token_tiles(routes: int, experts: int, tile: int) -> int:
    """Return the most (expert, token tile) pairs that any routing can need."""
    touched = at_most(routes, experts)
    return touched + (routes - touched) // tile


def row_block(columns: int) -> int:
    """A row up to this long is quantised in one pass."""
    return min(next_pow2(columns), 8192)


def requantize_tiles(routes: int, columns: int, target: Target) -> tuple[int, int, int]:
    """Return a program's rows, columns and warps.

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
