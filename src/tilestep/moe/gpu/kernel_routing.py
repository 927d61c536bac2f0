"""These kernels group routes by expert, on the device, into tiles of BLOCK_M.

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
def read_routes(batch: "tl.tuple", routes: tl.tensor, EARLY: tl.constexpr = False) -> tl.tensor:
    """Return the local expert of each of `routes`, or -1. `batch` is a `RouteArgs`."""
    tokens, in_range = routes // batch.TOP_K, routes < batch.num_routes
    rows_ptr = batch.ids_ptr + tokens.to(tl.int64) * batch.token_stride
    ids = load_index(rows_ptr, routes % batch.TOP_K, batch.slot_stride, in_range, -1, EARLY)
    return local_experts(batch, ids, tokens, in_range, EARLY)


@triton.jit
def local_experts(
    batch: "tl.tuple", ids: tl.tensor, tokens: tl.tensor, in_range: tl.tensor, EARLY: tl.constexpr = False
) -> tl.tensor:
    active = load_index(batch.mask_ptr, tokens, batch.mask_stride, in_range & (batch.mask_stride >= 0), 1, EARLY) != 0
    if batch.map_ptr is not None:
        ids = load_index(batch.map_ptr, ids, batch.map_stride, (ids >= 0) & (ids < batch.map_size), -1, EARLY)
    return tl.where(active & (ids >= 0) & (ids < batch.NUM_EXPERTS), ids, -1).to(tl.int32)


@triton.jit
def _place(
    out: "tl.tuple",
    routes: tl.tensor,
    experts: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    first_tiles: tl.tensor,
    used_tiles: tl.tensor,
) -> None:
    """Enter each route at its position among the `counts` routes of its expert, whose tiles start at `first_tiles`."""
    live = experts >= 0
    tiles = first_tiles + positions // out.BLOCK_M
    tl.store(out.tile_routes_ptr + tiles * out.BLOCK_M + positions % out.BLOCK_M, routes, mask=live)
    is_first = live & (positions % out.BLOCK_M == 0)
    tl.store(out.tiles_ptr + 2 * tiles, experts, mask=is_first)
    tl.store(out.tiles_ptr + 2 * tiles + 1, tl.minimum(counts - positions, out.BLOCK_M), mask=is_first)
    # There are never more tiles than routes, so route numbers reach every unused one.
    tl.store(out.tiles_ptr + 2 * routes + 1, 0, mask=(routes >= used_tiles) & (routes < out.max_tiles))


@triton.jit
def _place_pairwise(out: "tl.tuple", routes: tl.tensor, experts: tl.tensor, NUM_EXPERTS: tl.constexpr) -> None:
    """Group a few routes in registers. Experts are listed in the order in which they first appear."""
    same = experts[:, None] == experts[None, :]
    # One reduction gives the position in the low half and the count in the high. Its axis mostly stays within a thread.
    packed = tl.sum(tl.where(same, tl.where(routes[:, None] < routes[None, :], 0x10001, 0x10000), 0), 0)
    positions, counts = packed & 0xFFFF, packed >> 16
    is_first = (experts >= 0) & (positions == 0)
    tile_counts = tl.where(is_first, (counts + out.BLOCK_M - 1) // out.BLOCK_M, 0)
    first_tiles = tl.sum(tl.where(same, tl.where(is_first, tl.cumsum(tile_counts, 0) - tile_counts, 0)[:, None], 0), 0)
    _place(out, routes, experts, positions, counts, first_tiles, tl.sum(tile_counts))
    if out.counts_stride >= 0:
        all_experts = tl.arange(0, out.EXPERTS_BLOCK)
        tl.store(out.counts_ptr + all_experts.to(tl.int64) * out.counts_stride, 0, mask=all_experts < NUM_EXPERTS)
        tl.debug_barrier()
        tl.store(out.counts_ptr + experts.to(tl.int64) * out.counts_stride, counts, mask=is_first)


@triton.jit
def _take_positions(counters_ptr: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Return each route's position, from its expert's counter."""
    return tl.atomic_add(counters_ptr + experts * COUNTER_STRIDE, 1, mask=experts >= 0, sem="relaxed")


@triton.jit
def _place_counted(
    out: "tl.tuple",
    counters_ptr: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    positions: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
) -> None:
    """Once every route is counted, list the tiles by expert. Each program works out the offsets itself."""
    all_experts = tl.arange(0, out.EXPERTS_BLOCK)
    all_counts = tl.load(
        counters_ptr + all_experts * COUNTER_STRIDE, mask=all_experts < NUM_EXPERTS, other=0, cache_modifier=".cg"
    )
    counts = tl.load(counters_ptr + experts * COUNTER_STRIDE, mask=experts >= 0, other=0, cache_modifier=".cg")
    tile_counts = (all_counts + out.BLOCK_M - 1) // out.BLOCK_M
    first_tiles = tl.gather(tl.cumsum(tile_counts, 0) - tile_counts, tl.maximum(experts, 0), 0)
    _place(out, routes, experts, positions, counts, first_tiles, tl.sum(tile_counts))
    if (tl.program_id(0) == 0) & (out.counts_stride >= 0):
        tl.store(
            out.counts_ptr + all_experts.to(tl.int64) * out.counts_stride, all_counts, mask=all_experts < NUM_EXPERTS
        )


@triton.jit
def quantize_token(args: "tl.tuple", token: tl.tensor) -> None:
    row = (token + tl.arange(0, 1)).to(tl.int64)
    quantize_rows(
        args.x_ptr + row * args.x_stride, args.quantized_ptr, args.scales_ptr, row, row >= 0, args.HIDDEN,
        args.GROUP_SIZE, args.HIDDEN_BLOCK,
    )  # fmt: skip


@triton.jit
def list_shared_routes(
    tiles_ptr: tl.tensor,
    tile_routes_ptr: tl.tensor,
    num_routes: tl.int32,
    max_tiles: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    program: tl.tensor,
) -> None:
    """Give BLOCK tokens one more route each, after the `num_routes` others, in tiles of expert -1 after `max_tiles`."""
    tokens = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    left, tile_ptrs = num_routes // TOP_K - tokens, tiles_ptr + 2 * (max_tiles + tokens // BLOCK_M)
    tl.store(tile_routes_ptr + max_tiles * BLOCK_M + tokens, num_routes + tokens, left > 0)
    tl.store(tile_ptrs, -1, (left > 0) & (tokens % BLOCK_M == 0))
    tl.store(tile_ptrs + 1, tl.minimum(left, BLOCK_M), (left > 0) & (tokens % BLOCK_M == 0))


@triton.jit
def moe_prepare(
    quantize: "tl.tuple",
    counters_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    batch: "tl.tuple",
    out: "tl.tuple",
    MAX_ROUTES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program 0 groups the routes, and each of the others quantises a token.

    For 4 tokens of top-8, MAX_ROUTES is 32 and the grid is 1 + 4 programs. So few routes are compared pairwise, and
    there are no counters. With MAX_ROUTES = 0 the routes are too many for one program. It then only zeroes the
    counters, and leaves the rest to `moe_count` and `moe_place`. The tuples are a `TokenArgs`, a `RouteArgs` and a
    `ListArgs`.
    """
    pdl_wait_then_release(PDL)
    if tl.program_id(0) == 0:
        if counters_ptr is not None:
            all_experts = tl.arange(0, out.EXPERTS_BLOCK)
            tl.store(counters_ptr + all_experts * COUNTER_STRIDE, 0, mask=all_experts < batch.NUM_EXPERTS)
        if MAX_ROUTES > 0:
            routes = tl.arange(0, MAX_ROUTES)
            experts = read_routes(batch, routes)
            tl.store(route_experts_ptr + routes, experts, mask=routes < batch.num_routes)
            if counters_ptr is None:
                _place_pairwise(out, routes, experts, batch.NUM_EXPERTS)
            else:
                tl.debug_barrier()
                positions = _take_positions(counters_ptr, experts)
                tl.debug_barrier()
                _place_counted(out, counters_ptr, routes, experts, positions, batch.NUM_EXPERTS)
    elif quantize.x_ptr is not None:
        quantize_token(quantize, tl.program_id(0) - 1)


@triton.jit
def moe_count(
    counters_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    batch: "tl.tuple",
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Note each route's expert and position. With BLOCK = 128, program 1 takes routes 128-255."""
    pdl_wait_then_release(PDL)
    routes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = read_routes(batch, routes)
    tl.store(route_experts_ptr + routes, experts, mask=routes < batch.num_routes)
    tl.store(positions_ptr + routes, _take_positions(counters_ptr, experts), mask=experts >= 0)


@triton.jit
def moe_place(
    counters_ptr: tl.tensor,
    route_experts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    num_routes: tl.int32,
    out: "tl.tuple",
    NUM_EXPERTS: tl.constexpr,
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
    _place_counted(out, counters_ptr, routes, experts, positions, NUM_EXPERTS)
