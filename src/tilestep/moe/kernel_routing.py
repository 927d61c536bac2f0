"""Grouping routes by expert, on the device.

Route r is entry r of the flattened ids. The result is a list of token tiles: `tiles[t]` is (expert, routes in the
tile), with 0 routes past the end of the list, and `members[t]` names those routes. Their order changes no result.
"""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import load_index, take_turn
from tilestep.moe.kernel_quantize import quantize_rows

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
    total: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """The local expert of each of `routes`, or -1. A negative `mask_stride` means that there is no mask."""
    tokens, listed = routes // TOP_K, routes < total
    ids = load_index(ids_ptr + tokens.to(tl.int64) * token_stride, routes % TOP_K, slot_stride, listed, -1)
    active = load_index(mask_ptr, tokens, mask_stride, listed & (mask_stride >= 0), 1) != 0
    if map_ptr is not None:
        ids = load_index(map_ptr, ids, map_stride, (ids >= 0) & (ids < map_size), -1)
    return tl.where(active & (ids >= 0) & (ids < EXPERTS), ids, -1).to(tl.int32)


@triton.jit
def _place(
    tiles_ptr: tl.tensor,
    members_ptr: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    ranks: tl.tensor,
    loads: tl.tensor,
    first_tiles: tl.tensor,
    used_tiles: tl.tensor,
    max_tiles: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Enter each route at its rank among the `loads` routes of its expert, whose tiles start at `first_tiles`."""
    live = experts >= 0
    tiles = first_tiles + ranks // TILE
    tl.store(members_ptr + tiles * TILE + ranks % TILE, routes, mask=live)
    leads = live & (ranks % TILE == 0)
    tl.store(tiles_ptr + 2 * tiles, experts, mask=leads)
    tl.store(tiles_ptr + 2 * tiles + 1, tl.minimum(loads - ranks, TILE), mask=leads)
    # There are never more tiles than routes, so route numbers reach every unused one.
    tl.store(tiles_ptr + 2 * routes + 1, 0, mask=(routes >= used_tiles) & (routes < max_tiles))


@triton.jit
def _place_pairwise(
    tiles_ptr: tl.tensor,
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    counts_stride: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    max_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Group a few routes in registers. Experts are listed in the order in which they first appear."""
    same = experts[:, None] == experts[None, :]
    # Both counts in one reduction, along the axis that mostly stays within a thread.
    packed = tl.sum(tl.where(same, tl.where(routes[:, None] < routes[None, :], 0x10001, 0x10000), 0), 0)
    ranks, loads = packed & 0xFFFF, packed >> 16
    leads = (experts >= 0) & (ranks == 0)
    needed = tl.where(leads, (loads + TILE - 1) // TILE, 0)
    first_tiles = tl.sum(tl.where(same, tl.where(leads, tl.cumsum(needed, 0) - needed, 0)[:, None], 0), 0)
    _place(tiles_ptr, members_ptr, routes, experts, ranks, loads, first_tiles, tl.sum(needed), max_tiles, TILE)
    if counts_stride >= 0:
        everyone = tl.arange(0, EXPERTS_BLOCK)
        tl.store(counts_ptr + everyone.to(tl.int64) * counts_stride, 0, mask=everyone < EXPERTS)
        tl.debug_barrier()
        tl.store(counts_ptr + experts.to(tl.int64) * counts_stride, loads, mask=leads)


@triton.jit
def _rank(counters_ptr: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Each route's rank among the routes of its expert."""
    return tl.atomic_add(counters_ptr + experts * COUNTER_STRIDE, 1, mask=experts >= 0, sem="relaxed")


@triton.jit
def _place_ranked(
    counters_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    counts_stride: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    ranks: tl.tensor,
    max_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Once every route is ranked, list the tiles by expert. Each program works out the offsets for itself."""
    everyone = tl.arange(0, EXPERTS_BLOCK)
    all_loads = tl.load(
        counters_ptr + everyone * COUNTER_STRIDE, mask=everyone < EXPERTS, other=0, cache_modifier=".cg"
    )
    loads = tl.load(counters_ptr + experts * COUNTER_STRIDE, mask=experts >= 0, other=0, cache_modifier=".cg")
    needed = (all_loads + TILE - 1) // TILE
    first_tiles = tl.gather(tl.cumsum(needed, 0) - needed, tl.maximum(experts, 0), 0)
    _place(tiles_ptr, members_ptr, routes, experts, ranks, loads, first_tiles, tl.sum(needed), max_tiles, TILE)
    if (tl.program_id(0) == 0) & (counts_stride >= 0):
        tl.store(counts_ptr + everyone.to(tl.int64) * counts_stride, all_loads, mask=everyone < EXPERTS)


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
    experts_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    members_ptr: tl.tensor,
    total: tl.int32,
    max_tiles: tl.int32,
    x_stride: tl.int64,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    map_stride: tl.int64,
    map_size: tl.int64,
    mask_stride: tl.int64,
    counts_stride: tl.int64,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    ROUTES: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Program 0 groups the routes, and each of the others quantises a token.

    ROUTES is the most routes that there can be. With 0 they are too many for one program, and are left to `moe_count`
    and `moe_place`. With no counters they are few enough to compare pairwise.
    """
    take_turn(CHAINED)
    if tl.program_id(0) == 0:
        if counters_ptr is not None:
            everyone = tl.arange(0, EXPERTS_BLOCK)
            tl.store(counters_ptr + everyone * COUNTER_STRIDE, 0, mask=everyone < EXPERTS)
        if ROUTES > 0:
            routes = tl.arange(0, ROUTES)
            experts = read_routes(
                ids_ptr, token_stride, slot_stride, map_ptr, map_stride, map_size, mask_ptr, mask_stride,
                routes, total, EXPERTS, TOP_K,
            )  # fmt: skip
            tl.store(experts_ptr + routes, experts, mask=routes < total)
            if counters_ptr is None:
                _place_pairwise(
                    tiles_ptr, members_ptr, counts_ptr, counts_stride, routes, experts, max_tiles,
                    EXPERTS, EXPERTS_BLOCK, TILE,
                )  # fmt: skip
            else:
                tl.debug_barrier()
                ranks = _rank(counters_ptr, experts)
                tl.debug_barrier()
                _place_ranked(
                    counters_ptr, tiles_ptr, members_ptr, counts_ptr, counts_stride, routes, experts, ranks, max_tiles,
                    EXPERTS, EXPERTS_BLOCK, TILE,
                )  # fmt: skip
    elif x_ptr is not None:
        token = (tl.program_id(0) - 1 + tl.arange(0, 1)).to(tl.int64)
        quantize_rows(
            x_ptr + token * x_stride,
            quantized_ptr + token * HIDDEN,
            scales_ptr + token,
            token >= 0,
            HIDDEN,
            HIDDEN_BLOCK,
        )


@triton.jit
def moe_count(
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    total: tl.int32,
    token_stride: tl.int64,
    slot_stride: tl.int64,
    map_stride: tl.int64,
    map_size: tl.int64,
    mask_stride: tl.int64,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    routes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = read_routes(
        ids_ptr, token_stride, slot_stride, map_ptr, map_stride, map_size, mask_ptr, mask_stride,
        routes, total, EXPERTS, TOP_K,
    )  # fmt: skip
    tl.store(experts_ptr + routes, experts, mask=routes < total)
    tl.store(ranks_ptr + routes, _rank(counters_ptr, experts), mask=experts >= 0)


@triton.jit
def moe_place(
    counters_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    total: tl.int32,
    max_tiles: tl.int32,
    counts_stride: tl.int64,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    routes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.load(experts_ptr + routes, mask=routes < total, other=-1)
    ranks = tl.load(ranks_ptr + routes, mask=routes < total, other=0)
    _place_ranked(
        counters_ptr, tiles_ptr, members_ptr, counts_ptr, counts_stride, routes, experts, ranks, max_tiles,
        EXPERTS, EXPERTS_BLOCK, TILE,
    )  # fmt: skip
