"""The grouped matmul: a program takes some rows of one expert's weights and one tile of its routes.

The weights are the left operand. A matrix instruction wants at least 64 rows there and takes as few as 8 columns on
the right, so a handful of tokens wastes little.
"""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import release_next, take_turn, wait_for_previous
from tilestep.moe.kernel_weights import locate, prefetch


@triton.jit
def _pick_tile(max_tiles: tl.tensor, BLOCKS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """This program's token tile and block of rows. GROUP tiles go through the blocks side by side."""
    first = tl.program_id(0) // (GROUP * BLOCKS) * GROUP
    within = tl.program_id(0) % (GROUP * BLOCKS)
    size = 1 if GROUP == 1 else tl.minimum(max_tiles - first, GROUP)
    return first + within % size, within // size


@triton.jit
def _read_tile(tiles_ptr: tl.tensor, members_ptr: tl.tensor, tile: tl.tensor, total: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The tile's expert, its number of routes, and those routes. With no list, expert 0 takes every route."""
    if tiles_ptr is None:
        expert, count, routes = tile * 0, total - tile * TILE, tile * TILE + tl.arange(0, TILE)
    else:
        # Past the L1 cache, since this may run before the wait that would refresh it.
        expert = tl.load(tiles_ptr + 2 * tile, cache_modifier=".cg")
        count = tl.load(tiles_ptr + 2 * tile + 1, cache_modifier=".cg")
        routes = tl.load(members_ptr + tile * TILE + tl.arange(0, TILE), cache_modifier=".cg")
    return expert, count, routes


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
def _multiply(
    weight_ptrs: tl.tensor,
    column_stride: tl.tensor,
    input_ptrs: tl.tensor,
    live: tl.tensor,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tl.tensor:
    """[rows, routes] in fp32, from the addresses of the rows and of the routes' inputs."""
    steps = tl.arange(0, STEP)
    weight_ptrs = weight_ptrs[:, None] + steps[None, :] * column_stride
    input_ptrs = input_ptrs[None, :] + steps[:, None]
    dtype: tl.constexpr = tl.int32 if input_ptrs.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros([weight_ptrs.shape[0], input_ptrs.shape[1]], dtype)
    for done in range(0, DEPTH, STEP):
        if DEPTH % STEP == 0:
            weights = tl.load(weight_ptrs)
            inputs = tl.load(input_ptrs, mask=live[None, :], other=0)
        else:
            weights = tl.load(weight_ptrs, mask=steps[None, :] < DEPTH - done, other=0)
            inputs = tl.load(input_ptrs, mask=live[None, :] & (steps[:, None] < DEPTH - done), other=0)
        if WIDEN:
            weights, inputs = weights.to(tl.float32), inputs.to(tl.float32)
        total = tl.dot(weights, inputs, total, input_precision="ieee", out_dtype=dtype)
        weight_ptrs += STEP * column_stride
        input_ptrs += STEP
    return total.to(tl.float32)


@triton.jit
def _swiglu(z: tl.tensor, limit: tl.tensor) -> tl.tensor:
    rows: tl.constexpr = z.shape[0]
    routes: tl.constexpr = z.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(z, [rows // 16, 2, 8, routes]), (0, 2, 3, 1)))
    gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    up = tl.maximum(tl.minimum(up, limit, propagate_nan=tl.PropagateNan.ALL), -limit, propagate_nan=tl.PropagateNan.ALL)
    return tl.reshape(gate / (1.0 + tl.exp(-gate)) * up, [rows // 2, routes])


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
    total: tl.int32,
    max_tiles: tl.int32,
    prefetchers: tl.int32,
    limit: tl.float32,
    input_stride: tl.int64,
    WEIGHT_LAYOUT: tl.constexpr,
    SCALE_LAYOUT: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
    ROW_BYTES: tl.constexpr,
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
    expert, count, routes = _read_tile(tiles_ptr, members_ptr, tile, total, TILE)
    weights, row_stride, column_stride = locate(weight_ptr, table_ptr, tl.where(count > 0, expert, 0), WEIGHT_LAYOUT)
    if not GATED:
        if ROW_BYTES > 0:
            if (count > 0) & (tl.program_id(0) < prefetchers):
                first = block.to(tl.int64) * ROWS
                prefetch(weights + first * row_stride, tl.minimum(FEATURES - block * ROWS, ROWS) * ROW_BYTES)
        wait_for_previous(CHAINED)
    if count <= 0:
        return

    live = tl.arange(0, TILE) < count
    inputs = tl.where(live, routes, 0) // ROUTES_PER_INPUT
    rows = _weight_rows(block, FEATURES, ROWS, GATED)
    if scales_ptr is not None:
        scales, scale_stride, _ = locate(scales_ptr, table_ptr, expert, SCALE_LAYOUT)
        row_scales = tl.load(scales + rows * scale_stride).to(tl.float32)
        input_scales = tl.load(input_scales_ptr + inputs, mask=live, other=0.0)
    input_ptrs = input_ptr + inputs.to(tl.int64) * input_stride
    result = _multiply(weights + rows * row_stride, column_stride, input_ptrs, live, DEPTH, STEP, WIDEN)
    if scales_ptr is not None:
        result = result * row_scales[:, None] * input_scales[None, :]
    if GATED:
        result = _swiglu(result, limit)
    features = block * width + tl.arange(0, width)
    out_ptrs = out_ptr + routes.to(tl.int64)[None, :] * FEATURES + features[:, None]
    tl.store(out_ptrs, result, mask=live[None, :] & (features[:, None] < FEATURES))
