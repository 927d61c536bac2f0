"""Tiles for the MoE kernels: a pure function of the layer, the batch's size class and the target."""

from dataclasses import dataclass, replace

from tilestep._core.intmath import ceil_div, floor_pow2, next_pow2
from tilestep._core.target import Target
from tilestep._core.tuned import Tiles, TunedKey, tile_field, tuned_or

# Batches are classed by the next power of two, and all that are larger than this share its class.
LARGEST_CLASS = 16384
# Up to this many routes, one program groups them by comparing every pair.
PAIRWISE_ROUTES = 64
# Up to this many, one program still groups them, with atomics. That saves two launches, about 2 us.
ONE_PROGRAM_ROUTES = 512


@dataclass(frozen=True)
class MoeTiles(Tiles):
    """A matmul tile is `rows` of one expert's weights by `tokens` of its routes, and `depth` bytes of each a step."""

    tokens: int = tile_field(8, 256)
    up_rows: int = tile_field(16, 256)
    up_depth: int = tile_field(32, 1024)
    up_warps: int = tile_field(1, 16)
    up_stages: int = tile_field(1, 12, power_of_two=False)
    down_rows: int = tile_field(16, 256)
    down_depth: int = tile_field(32, 1024)
    down_warps: int = tile_field(1, 16)
    down_stages: int = tile_field(1, 12, power_of_two=False)
    # Token tiles that run side by side, so that they share one read of their expert's weights.
    group: int = tile_field(1, 64)
    # Steps of the second matmul's weights that are loaded while the first matmul is still running.
    early: int = tile_field(0, 8, power_of_two=False)
    # How many times the product's width may be halved, for a token tile that is not full.
    narrow: int = tile_field(0, 3, power_of_two=False)
    # Whether to ask L2 to hold the results. Streaming weights otherwise evict them, which cost up to 8 us on an H100.
    keep: int = tile_field(0, 1)
    # Whether their reader then drops them from L2, so that they are never written to memory.
    discard: int = tile_field(0, 1)

    @property
    def halvings(self) -> int:
        """`narrow`, down to a width of 16."""
        return min(self.narrow, max(self.tokens // 16, 1).bit_length() - 1)


@dataclass(frozen=True)
class MoeShape:
    """What the tiles depend on."""

    hidden: int
    intermediate: int
    experts: int  # That the routes are spread over, those of other ranks included.
    top_k: int
    itemsize: int
    tokens: int  # The size class.

    def key(self, target: Target) -> TunedKey:
        return TunedKey(target.name, "moe", " ".join(f"{name}={value}" for name, value in vars(self).items()))


def size_class(tokens: int) -> int:
    return min(next_pow2(tokens), LARGEST_CLASS)


# A batch of a few routes is bound by latency, a larger one by memory, and a prefill by arithmetic.
_LATENCY = MoeTiles(16, 64, 256, 4, 4, 64, 256, 4, 3, group=1, early=3, narrow=0, keep=1, discard=0)
_MEMORY = MoeTiles(16, 64, 256, 4, 4, 128, 128, 4, 3, group=1, early=0, narrow=1, keep=1, discard=0)
_WIDE = MoeTiles(128, 128, 128, 4, 3, 128, 128, 4, 3, group=8, early=0, narrow=1, keep=0, discard=0)
_ARITHMETIC = MoeTiles(128, 256, 128, 8, 4, 256, 128, 8, 4, group=8, early=0, narrow=1, keep=0, discard=0)
_NO_MATRIX_UNITS = MoeTiles(16, 64, 128, 4, 2, 64, 128, 4, 2, group=8, early=0, narrow=0, keep=0, discard=0)


def default_tiles(shape: MoeShape, target: Target) -> MoeTiles:
    routes = shape.tokens * shape.top_k
    load = routes / shape.experts  # Routes that an expert gets on average.
    # Half as many again, so that few experts spill into a second tile and are read twice. Real routing is skewed, so a
    # large batch has busy experts whatever the average.
    tokens = min(
        max(next_pow2(int(1.5 * load)), 16 if shape.tokens < 256 else 32), next_pow2(max(shape.tokens, 16)), 128
    )
    if shape.itemsize == 4:
        return replace(_NO_MATRIX_UNITS, tokens=min(tokens, 32))
    if routes <= PAIRWISE_ROUTES and tokens == 16:
        if shape.tokens == 1 and target.chains:
            return replace(_LATENCY, tokens=8)
        return replace(_LATENCY, up_stages=3)
    # On an H100, dropping results saves up to 18 us once there are 4 MB of them, and can cost 1.5 us below that.
    keep = shape.tokens <= 256
    cache = {"keep": int(keep), "discard": int(keep and routes * shape.hidden >= 2**21)}
    if tokens <= 32:
        return replace(_MEMORY, tokens=tokens, **cache)
    if shape.itemsize == 2 and load >= 256 and target.chains:
        if load >= 1024:
            return replace(_ARITHMETIC, tokens=256, up_rows=128, down_rows=128, group=4, narrow=3)
        return _ARITHMETIC
    group = _WIDE.group if load > tokens / 2 else 1
    down_stages = 4 if keep and tokens == 64 else _WIDE.down_stages
    return replace(_WIDE, tokens=tokens, down_stages=down_stages, group=group, narrow=int(load <= 512), **cache)


def choose_tiles(shape: MoeShape, target: Target) -> MoeTiles:
    tiles = default_tiles(shape, target)
    if target.ascend:  # Only `tokens` applies there. Its matrix core takes 16 rows, and large tiles are known to hang.
        return replace(tiles, tokens=16 if tiles.tokens <= 16 else 64)
    return tuned_or(tiles, shape.key(target))


@dataclass(frozen=True)
class MatmulTiles:
    """One matmul's share of a `MoeTiles`, fitted to its sizes and to the target's shared memory."""

    rows: int
    depth: int  # In elements.
    warps: int
    stages: int
    early: int

    @classmethod
    def fit(cls, tiles: MoeTiles, gated: bool, rows: int, depth: int, itemsize: int, target: Target) -> "MatmulTiles":
        wanted = (tiles.up_rows, tiles.up_depth, tiles.up_warps, tiles.up_stages)
        if not gated:
            wanted = (tiles.down_rows, tiles.down_depth, tiles.down_warps, tiles.down_stages)
        block_rows, step, warps, stages = wanted
        block_rows = min(block_rows, max(next_pow2(rows), 16))
        # A matrix instruction takes at least 32 bytes and 16 elements of each row.
        least = max(32, 16 * itemsize)
        step = max(min(step, next_pow2(depth * itemsize)), least)
        while step > 128 and depth * itemsize % step:
            step //= 2
        stages = min(stages, ceil_div(depth * itemsize, step) + 1)
        while stages * (block_rows + tiles.tokens) * step > target.shared_bytes and (stages > 2 or step > least):
            stages, step = (stages - 1, step) if stages > 2 else (stages, step // 2)
        early = min(tiles.early, ceil_div(depth * itemsize, step), stages) if target.chains and not gated else 0
        return cls(block_rows, step // itemsize, warps, stages, early)


def max_token_tiles(routes: int, experts: int, tile: int) -> int:
    """The most (expert, token tile) pairs that any routing can need."""
    touched = min(routes, experts)
    return touched + (routes - touched) // tile


def row_block(columns: int) -> int:
    """A row up to this long is quantised in one pass."""
    return min(next_pow2(columns), 8192)


def requantize_tiles(routes: int, columns: int, target: Target) -> tuple[int, int, int]:
    """Rows, columns and warps. Few routes want little work a thread; many want few programs, at 1.2 ns a launch."""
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


def ascend_routing_tile(experts: int, target: Target) -> tuple[int, int]:
    """Tokens and experts that are compared at once. A pair takes up to 24 bytes on chip."""
    tokens = 32
    return tokens, min(floor_pow2(target.shared_bytes // (24 * tokens)), max(next_pow2(experts), 32))


def ascend_matmul_tile(
    tiles: MoeTiles, features: int, depth: int, itemsize: int, strided: bool, target: Target
) -> tuple[int, int]:
    """Features, and elements of depth. The epilogue takes up to 24 bytes on chip for each result."""
    if strided:  # Weights with no adjacent elements pass through the vector core, at 32 bytes each.
        return 32, 32
    rows = min(floor_pow2(target.shared_bytes // (24 * tiles.tokens)), 256, max(next_pow2(features), 32))
    return rows, min(256 // itemsize, max(next_pow2(depth), 32))
