"""Grouping routes by expert, on the device, into tiles of BLOCK_M.

Route r is entry r of the flattened ids. With BLOCK_M = 2 and expert ids [1, 0, 1, 1], the tiles are (expert 0:
route 1), (expert 1: routes 0, 2) and (expert 1: route 3). `tiles[t]` holds tile t's expert and its number of routes,
which is 0 past the end of the list, and `tile_routes[t]` holds those routes. Their order changes no result.

A route's position is its place among the routes of its expert: above, route 3 has position 2.
"""

import triton
import triton.language as tl

from tilestep._device.indexing import load_index
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.moe.common.kernel_quantize import quantize_rows

COUNTER_STRIDE = tl.constexpr(32)  # A cache line each, so that atomics on different experts do not queue.


@triton.jit
def read_routes(
    ids_ptr: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    map_ptr: tl.tensor,
    map_stride: tl.tensor,
    map_size: tl.tensor,
    mask_ptr: tl.tensor,
    mask_stride: tl.tensor,
    routes: tl.tensor,
    num_routes: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> tl.tensor:
    """The local expert of each of `routes`, or -1. A negative `mask_stride` means that there is no mask."""
    tokens, in_range = routes // TOP_K, routes < num_routes
    ids = load_index(ids_ptr + tokens.to(tl.int64) * token_stride, routes % TOP_K, slot_stride, in_range, -1, EARLY)
    active = load_index(mask_ptr, tokens, mask_stride, in_range & (mask_stride >= 0), 1, EARLY) != 0
    if map_ptr is not None:
        ids = load_index(map_ptr, ids, map_stride, (ids >= 0) & (ids < map_size), -1, EARLY)
    return tl.where(active & (ids >= 0) & (ids < NUM_EXPERTS), ids, -1).to(tl.int32)


@triton.jit
def _place(
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    first_tiles: tl.tensor,
    used_tiles: tl.tensor,
    max_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Enter each route at its position among the `counts` routes of its expert, whose tiles start at `first_tiles`."""
    live = experts >= 0
    tiles = first_tiles + positions // BLOCK_M
    tl.store(tile_routes_ptr + tiles * BLOCK_M + positions % BLOCK_M, routes, mask=live)
    is_first = live & (positions % BLOCK_M == 0)
    tl.store(tiles_ptr + 2 * tiles, experts, mask=is_first)
    tl.store(tiles_ptr + 2 * tiles + 1, tl.minimum(counts - positions, BLOCK_M), mask=is_first)
    # There are never more tiles than routes, so route numbers reach every unused one.
    tl.store(tiles_ptr + 2 * routes + 1, 0, mask=(routes >= used_tiles) & (routes < max_tiles))


@triton.jit
def _place_pairwise(
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    counts_stride: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    max_tiles: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Group a few routes in registers. Experts are listed in the order in which they first appear."""
    same = experts[:, None] == experts[None, :]
    # One reduction gives the position in the low half and the count in the high. Its axis mostly stays within a thread.
    packed = tl.sum(tl.where(same, tl.where(routes[:, None] < routes[None, :], 0x10001, 0x10000), 0), 0)
    positions, counts = packed & 0xFFFF, packed >> 16
    is_first = (experts >= 0) & (positions == 0)
    tile_counts = tl.where(is_first, (counts + BLOCK_M - 1) // BLOCK_M, 0)
    first_tiles = tl.sum(tl.where(same, tl.where(is_first, tl.cumsum(tile_counts, 0) - tile_counts, 0)[:, None], 0), 0)
    _place(
        tiles_ptr, tile_routes_ptr, routes, experts, positions, counts, first_tiles, tl.sum(tile_counts), max_tiles,
        BLOCK_M,
    )  # fmt: skip
    if counts_stride >= 0:
        all_experts = tl.arange(0, EXPERTS_BLOCK)
        tl.store(counts_ptr + all_experts.to(tl.int64) * counts_stride, 0, mask=all_experts < NUM_EXPERTS)
        tl.debug_barrier()
        tl.store(counts_ptr + experts.to(tl.int64) * counts_stride, counts, mask=is_first)


@triton.jit
def _take_positions(counters_ptr: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Each route's position, from its expert's counter."""
    return tl.atomic_add(counters_ptr + experts * COUNTER_STRIDE, 1, mask=experts >= 0, sem="relaxed")


@triton.jit
def _place_counted(
    counters_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    counts_stride: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    positions: tl.tensor,
    max_tiles: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Once every route is counted, list the tiles by expert. Each program works out the offsets itself."""
    all_experts = tl.arange(0, EXPERTS_BLOCK)
    all_counts = tl.load(
        counters_ptr + all_experts * COUNTER_STRIDE, mask=all_experts < NUM_EXPERTS, other=0, cache_modifier=".cg"
    )
    counts = tl.load(counters_ptr + experts * COUNTER_STRIDE, mask=experts >= 0, other=0, cache_modifier=".cg")
    tile_counts = (all_counts + BLOCK_M - 1) // BLOCK_M
    first_tiles = tl.gather(tl.cumsum(tile_counts, 0) - tile_counts, tl.maximum(experts, 0), 0)
    _place(
        tiles_ptr, tile_routes_ptr, routes, experts, positions, counts, first_tiles, tl.sum(tile_counts), max_tiles,
        BLOCK_M,
    )  # fmt: skip
    if (tl.program_id(0) == 0) & (counts_stride >= 0):
        tl.store(counts_ptr + all_experts.to(tl.int64) * counts_stride, all_counts, mask=all_experts < NUM_EXPERTS)


@triton.jit
def quantize_token(
    x_ptr: tl.tensor,
    quantized_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    x_stride: tl.int64,
    HIDDEN: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    token: tl.tensor,
) -> None:
    row = (token + tl.arange(0, 1)).to(tl.int64)
    quantize_rows(x_ptr + row * x_stride, quantized_ptr, scales_ptr, row, row >= 0, HIDDEN, GROUP_SIZE, HIDDEN_BLOCK)


@triton.jit
def list_shared_route(
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    num_routes: tl.int32,
    max_tiles: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    token: tl.tensor,
) -> None:
    """Give the token one more route, after the `num_routes` others, in tiles of expert -1 after their `max_tiles`."""
    tl.store(tile_routes_ptr + max_tiles * BLOCK_M + token, num_routes + token)
    if token % BLOCK_M == 0:
        tile_ptr = tiles_ptr + 2 * (max_tiles + token // BLOCK_M)
        tl.store(tile_ptr, -1)
        tl.store(tile_ptr + 1, tl.minimum(num_routes // TOP_K - token, BLOCK_M))


@triton.jit
def moe_prepare(
    x_ptr: tl.tensor,
    quantized_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    num_routes: tl.int32,
    max_tiles: tl.int32,
    x_stride: tl.int64,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    map_stride: tl.int64,
    map_size: tl.int64,
    mask_stride: tl.int64,
    counts_stride: tl.int64,
    NUM_EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    MAX_ROUTES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program 0 groups the routes, and each of the others quantises a token.

    For 4 tokens of top-8, MAX_ROUTES is 32 and the grid is 1 + 4 programs. So few routes are compared pairwise, and
    there are no counters. With MAX_ROUTES = 0 the routes are too many for one program. It then only zeroes the
    counters, and leaves the rest to `moe_count` and `moe_place`.
    """
    pdl_wait_then_release(PDL)
    if tl.program_id(0) == 0:
        if counters_ptr is not None:
            all_experts = tl.arange(0, EXPERTS_BLOCK)
            tl.store(counters_ptr + all_experts * COUNTER_STRIDE, 0, mask=all_experts < NUM_EXPERTS)
        if MAX_ROUTES > 0:
            routes = tl.arange(0, MAX_ROUTES)
            experts = read_routes(
                ids_ptr, token_stride, slot_stride, map_ptr, map_stride, map_size, mask_ptr, mask_stride,
                routes, num_routes, NUM_EXPERTS, TOP_K,
            )  # fmt: skip
            tl.store(route_experts_ptr + routes, experts, mask=routes < num_routes)
            if counters_ptr is None:
                _place_pairwise(
                    tiles_ptr, tile_routes_ptr, counts_ptr, counts_stride, routes, experts, max_tiles,
                    NUM_EXPERTS, EXPERTS_BLOCK, BLOCK_M,
                )  # fmt: skip
            else:
                tl.debug_barrier()
                positions = _take_positions(counters_ptr, experts)
                tl.debug_barrier()
                _place_counted(
                    counters_ptr, tiles_ptr, tile_routes_ptr, counts_ptr, counts_stride, routes, experts, positions,
                    max_tiles, NUM_EXPERTS, EXPERTS_BLOCK, BLOCK_M,
                )  # fmt: skip
    elif x_ptr is not None:
        quantize_token(
            x_ptr, quantized_ptr, scales_ptr, x_stride, HIDDEN, GROUP_SIZE, HIDDEN_BLOCK, tl.program_id(0) - 1
        )


@triton.jit
def moe_count(
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    num_routes: tl.int32,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    map_stride: tl.int64,
    map_size: tl.int64,
    mask_stride: tl.int64,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Note each route's expert and position. With BLOCK = 128, program 1 takes routes 128-255."""
    pdl_wait_then_release(PDL)
    routes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = read_routes(
        ids_ptr, token_stride, slot_stride, map_ptr, map_stride, map_size, mask_ptr, mask_stride,
        routes, num_routes, NUM_EXPERTS, TOP_K,
    )  # fmt: skip
    tl.store(route_experts_ptr + routes, experts, mask=routes < num_routes)
    tl.store(positions_ptr + routes, _take_positions(counters_ptr, experts), mask=experts >= 0)


@triton.jit
def moe_place(
    counters_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    num_routes: tl.int32,
    max_tiles: tl.int32,
    counts_stride: tl.int64,
    NUM_EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Enter BLOCK routes in the tile list.

    With BLOCK_M = 16 and counts [20, 5], expert 0 has tiles 0 and 1 and expert 1 has tile 2. The route at position 17
    of expert 0 becomes entry 1 of tile 1.
    """
    pdl_wait_then_release(PDL)
    routes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.load(route_experts_ptr + routes, mask=routes < num_routes, other=-1)
    positions = tl.load(positions_ptr + routes, mask=routes < num_routes, other=0)
    _place_counted(
        counters_ptr, tiles_ptr, tile_routes_ptr, counts_ptr, counts_stride, routes, experts, positions, max_tiles,
        NUM_EXPERTS, EXPERTS_BLOCK, BLOCK_M,
    )  # fmt: skip
