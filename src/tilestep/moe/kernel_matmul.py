"""The grouped matmul: a program takes some rows of one expert's weights and one tile of its routes.

The weights are the left operand. A matrix instruction wants at least 64 rows there and takes as few as 8 columns on
the right, so a handful of tokens wastes little.
"""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import release_next, silu, take_turn, wait_for_previous
from tilestep.moe.kernel_addresses import locate, peer_offset


@triton.jit
def _pick_tile(max_tiles: tl.tensor, BLOCKS: tl.constexpr, GROUP: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's token tile and block of rows. GROUP tiles go through the blocks side by side."""
    group, within = tl.program_id(0) // (GROUP * BLOCKS), tl.program_id(0) % (GROUP * BLOCKS)
    if GROUP == 1:
        # From both ends of the list at once. Its unused tiles are last, and each still costs a launch; among the
        # used ones, that time is hidden.
        tile, block = tl.where(group % 2 == 0, group // 2, max_tiles - 1 - group // 2), within
    else:
        size = tl.minimum(max_tiles - group * GROUP, GROUP)
        tile, block = group * GROUP + within % size, within // size
    return tile, block


@triton.jit
def _read_tile(tiles_ptr: tl.tensor, tile: tl.tensor, total: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tile's expert and its number of routes. With no list, expert 0 takes every route."""
    if tiles_ptr is None:
        expert, count = tile * 0, total - tile * TILE
    else:
        # Past the L1 cache, since this may run before the wait that would refresh it.
        expert = tl.load(tiles_ptr + 2 * tile, cache_modifier=".cg")
        count = tl.load(tiles_ptr + 2 * tile + 1, cache_modifier=".cg")
    return expert, count


@triton.jit
def _read_members(members_ptr: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    places = first + tl.arange(0, COUNT)
    return places if members_ptr is None else tl.load(members_ptr + places, cache_modifier=".cg")


@triton.jit
def _weight_rows(block: tl.tensor, FEATURES: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The weight rows of a block. Past the last feature they repeat it, so that loads need no mask."""
    lanes = tl.arange(0, ROWS)
    if GATED:
        # Eight gate rows, then their up rows: rows eight apart accumulate in the same thread.
        features = block * (ROWS // 2) + lanes // 16 * 8 + lanes % 8
    else:
        features = block * ROWS + lanes
    if FEATURES % ROWS != 0:
        features = tl.minimum(features, FEATURES - 1)
    if GATED:
        features += lanes // 8 % 2 * FEATURES
    return features.to(tl.int64)


@triton.jit
def _load_weights(
    ptrs: tl.tensor, done: tl.tensor, DEPTH: tl.constexpr, STEP: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    if DEPTH % STEP == 0:
        weights = tl.load(ptrs, eviction_policy=POLICY)
    else:
        weights = tl.load(ptrs, mask=tl.arange(0, STEP)[None, :] < DEPTH - done, other=0, eviction_policy=POLICY)
    return weights


@triton.jit
def _accumulate(
    total: tl.tensor,
    weights: tl.tensor,
    input_ptrs: tl.tensor,
    live: tl.tensor,
    done: tl.tensor,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tl.tensor:
    mask = live[None, :]
    if DEPTH % STEP != 0:
        mask &= tl.arange(0, STEP)[:, None] < DEPTH - done
    inputs = tl.load(input_ptrs, mask=mask, other=0)
    if WIDEN:
        weights, inputs = weights.to(tl.float32), inputs.to(tl.float32)
    return tl.dot(weights, inputs, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def _multiply(
    weight_ptrs: tl.tensor,
    column_stride: tl.tensor,
    input_ptrs: tl.tensor,
    live: tl.tensor,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tl.tensor:
    """[rows, routes] in fp32, from the addresses of the rows and of the routes' inputs.

    With EARLY > 0, that many steps of weights are loaded first, and only then does it wait for the inputs.
    """
    weight_ptrs = weight_ptrs[:, None] + tl.arange(0, STEP)[None, :] * column_stride
    input_ptrs = input_ptrs[None, :] + tl.arange(0, STEP)[:, None]
    dtype: tl.constexpr = tl.int32 if input_ptrs.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros([weight_ptrs.shape[0], input_ptrs.shape[1]], dtype)
    early: tl.tuple = ()
    for i in tl.static_range(EARLY):
        early += (_load_weights(weight_ptrs, i * STEP, DEPTH, STEP, "evict_first"),)
        weight_ptrs += STEP * column_stride
    wait_for_previous(EARLY > 0)
    for i in tl.static_range(EARLY):
        total = _accumulate(total, early[i], input_ptrs, live, i * STEP, DEPTH, STEP, WIDEN)
        input_ptrs += STEP
    for done in range(EARLY * STEP, DEPTH, STEP):
        total = _accumulate(
            total, _load_weights(weight_ptrs, done, DEPTH, STEP, ""), input_ptrs, live, done, DEPTH, STEP, WIDEN
        )
        weight_ptrs += STEP * column_stride
        input_ptrs += STEP
    return total.to(tl.float32)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    up = tl.maximum(tl.minimum(up, limit, propagate_nan=tl.PropagateNan.ALL), -limit, propagate_nan=tl.PropagateNan.ALL)
    return silu(gate, PTX) * up


@triton.jit
def _swiglu(z: tl.tensor, limit: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = z.shape[0]
    routes: tl.constexpr = z.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(z, [rows // 16, 2, 8, routes]), (0, 2, 3, 1)))
    return tl.reshape(activate(gate, up, limit, PTX), [rows // 2, routes])


@triton.jit
def _run_tile(
    input_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    input_stride: tl.tensor,
    weight_ptrs: tl.tensor,
    column_stride: tl.tensor,
    row_scales: tl.tensor,
    out_ptrs: tl.tensor,
    inside: tl.tensor,
    shifts_ptr: tl.tensor,
    per_rank: tl.tensor,
    routes: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
    PTX: tl.constexpr,
    WIDEN: tl.constexpr,
    KEEP: tl.constexpr,
) -> None:
    """Multiply, scale and store, for the first `count` of `routes`."""
    live = tl.arange(0, routes.shape[0]) < count
    inputs = (routes.to(tl.uint32) // ROUTES_PER_INPUT).to(tl.int64)
    # Loading the scales first hides their latency, where there are registers to spare and nothing to wait for.
    scales_first: tl.constexpr = routes.shape[0] <= 32 and EARLY == 0
    if row_scales is not None and scales_first:
        input_scales = tl.load(input_scales_ptr + inputs, mask=live, other=0.0)
    result = _multiply(weight_ptrs, column_stride, input_ptr + inputs * input_stride, live, DEPTH, STEP, EARLY, WIDEN)
    if row_scales is not None:
        if not scales_first:
            input_scales = tl.load(input_scales_ptr + inputs, mask=live, other=0.0)
        result = result * row_scales.to(tl.float32)[:, None] * input_scales[None, :]
    if GATED:
        result = _swiglu(result, limit, PTX)
    if shifts_ptr is None:
        places = routes.to(tl.int64)[None, :] * FEATURES
    else:
        home = peer_offset(out_ptrs, shifts_ptr, routes // per_rank, live)
        places = (home + (routes % per_rank).to(tl.int64) * FEATURES)[None, :]
    tl.store(
        out_ptrs[:, None] + places,
        result,
        mask=inside[:, None] & live[None, :],
        eviction_policy="evict_last" if KEEP else "",
    )


@triton.jit
def moe_matmul(
    input_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    members_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    per_rank: tl.int32,
    total: tl.int32,
    max_tiles: tl.int32,
    limit: tl.float32,
    input_stride: tl.int64,
    WEIGHT_FIRST: tl.constexpr,
    WEIGHT_ROW_STRIDE: tl.constexpr,
    WEIGHT_COLUMN_STRIDE: tl.constexpr,
    WEIGHT_ALIGNED: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    SCALE_ALIGNED: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
    KEEP: tl.constexpr,
    EARLY: tl.constexpr,
    NARROW: tl.constexpr,
    PTX: tl.constexpr,
    WIDEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """out[route] = input[route // ROUTES_PER_INPUT] . weight[expert]^T, scaled, and through SwiGLU if GATED."""
    if GATED:
        take_turn(CHAINED)
    else:
        # The first matmul waited for the tile list before it released anyone, so the list may be read at once.
        release_next(CHAINED)
    width: tl.constexpr = ROWS // 2 if GATED else ROWS
    tile, block = _pick_tile(max_tiles, (FEATURES + width - 1) // width, GROUP)
    expert, count = _read_tile(tiles_ptr, tile, total, TILE)
    routes: tl.tuple = ()
    for halvings in tl.static_range(NARROW + 1):
        routes += (_read_members(members_ptr, tile * TILE, TILE >> halvings),)
    if not GATED:
        if EARLY == 0 or count <= 0:
            wait_for_previous(CHAINED)
    if count <= 0:
        return

    rows = _weight_rows(block, FEATURES, ROWS, GATED)
    weights, row_stride, column_stride = locate(
        weight_ptr, table_ptr, expert, WEIGHT_FIRST, WEIGHT_ROW_STRIDE, WEIGHT_COLUMN_STRIDE, WEIGHT_ALIGNED
    )
    if scales_ptr is None:
        row_scales = None
    else:
        scales, scale_stride, _ = locate(scales_ptr, table_ptr, expert, SCALE_FIRST, SCALE_STRIDE, 0, SCALE_ALIGNED)
        row_scales = tl.load(scales + rows * scale_stride)
    features = block * width + tl.arange(0, width)
    # A tile takes the narrowest product that holds its routes.
    for halvings in tl.static_range(NARROW + 1):
        if (halvings == 0 or count <= TILE >> halvings) and (halvings == NARROW or count > TILE >> (halvings + 1)):
            _run_tile(
                input_ptr, input_scales_ptr, input_stride, weights + rows * row_stride, column_stride, row_scales,
                out_ptr + features, features < FEATURES, shifts_ptr, per_rank, routes[halvings], count, limit,
                FEATURES, DEPTH, ROUTES_PER_INPUT, GATED, STEP, EARLY, PTX, WIDEN, KEEP,
            )  # fmt: skip
