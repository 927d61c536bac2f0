"""The grouped matmul for Ascend, whose matrix core wants whole tiles: its inputs are rows that are sorted by expert."""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import jobs_of
from tilestep.moe.kernel_addresses import locate
from tilestep.moe.kernel_matmul import activate


@triton.jit
def _find_tile(
    row_ends_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    SEARCH_STEP: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The tile's expert, its first row, and the number of that expert's rows from there on."""
    expert, step = tile * 0, tl.full([], SEARCH_STEP, tl.int32)
    while step > 0:  # Unrolled, this takes the compiler exponential time.
        later = expert + step
        expert = tl.where(tl.load(tile_ends_ptr + tl.minimum(later, EXPERTS) - 1) <= tile, later, expert)
        step //= 2
    previous, follows = tl.maximum(expert - 1, 0), tl.minimum(expert, 1)
    first = follows * tl.load(row_ends_ptr + previous) + (tile - follows * tl.load(tile_ends_ptr + previous)) * TILE
    return expert, first, tl.load(row_ends_ptr + expert) - first


@triton.jit
def _load_tile(
    ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tl.tensor:
    down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, STEP)[None, :]
    ptrs = ptr + down.to(tl.int64) * row_stride + across.to(tl.int64) * column_stride
    tile = tl.load(ptrs, mask=(down < rows) & (across < columns), other=0)
    return tile.to(tl.float32) if WIDEN else tile


@triton.jit
def _multiply(
    input_ptr: tl.tensor,
    input_stride: tl.tensor,
    input_scales: tl.tensor,
    count: tl.tensor,
    weight_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    scales_ptr: tl.tensor,
    scale_stride: tl.tensor,
    first: tl.tensor,
    features: tl.tensor,
    depth: tl.tensor,
    INPUT_MAJOR: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tl.tensor:
    """[TILE, ROWS] in fp32: `count` inputs by `features` weight rows from `first`, scaled."""
    total = tl.zeros([TILE, ROWS], tl.float32 if scales_ptr is None else tl.int32)
    first = first.to(tl.int64)
    for done in range(0, depth, STEP):
        inputs = _load_tile(input_ptr + done, input_stride, 1, count, depth - done, TILE, STEP, WIDEN)
        corner = weight_ptr + first * row_stride + done * column_stride
        if INPUT_MAJOR:
            weights = _load_tile(corner, column_stride, row_stride, depth - done, features, STEP, ROWS, WIDEN)
        else:
            weights = tl.trans(_load_tile(corner, row_stride, column_stride, features, depth - done, ROWS, STEP, WIDEN))
        total = tl.dot(inputs, weights, total, input_precision="ieee", out_dtype=total.dtype)
    result = total.to(tl.float32)
    if scales_ptr is not None:
        lanes = tl.arange(0, ROWS)
        scales = tl.load(scales_ptr + (first + lanes.to(tl.int64)) * scale_stride, mask=lanes < features, other=0.0)
        result = result * scales.to(tl.float32)[None, :] * input_scales[:, None]
    return result


@triton.jit
def ascend_moe_matmul(
    input_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    row_ends_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total: tl.int32,
    blocks: tl.int32,
    depth: tl.int32,
    limit: tl.float32,
    input_stride: tl.int64,
    WEIGHT_FIRST: tl.constexpr,
    WEIGHT_ROW_STRIDE: tl.constexpr,
    WEIGHT_COLUMN_STRIDE: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    SEARCH_STEP: tl.constexpr,
    FEATURES: tl.constexpr,
    INPUT_MAJOR: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """A job is one tile of an expert's inputs by ROWS features. With no ends, expert 0 takes all `total` rows.

    `blocks` of features is not a constant, since the compiler fails on a constant offset from an address in a table.
    """
    down, across = tl.arange(0, TILE), tl.arange(0, ROWS)
    tiles = (total + TILE - 1) // TILE if tile_ends_ptr is None else tl.load(tile_ends_ptr + EXPERTS - 1)
    first_job, end, step = jobs_of(tiles * blocks)
    for job in range(first_job, end, step):
        tile, feature = job // blocks, job % blocks * ROWS
        if tile_ends_ptr is None:
            expert, first, count = tile * 0, tile * TILE, total - tile * TILE
        else:
            expert, first, count = _find_tile(row_ends_ptr, tile_ends_ptr, tile, EXPERTS, SEARCH_STEP, TILE)
        weights, row_stride, column_stride = locate(
            weight_ptr, table_ptr, expert, WEIGHT_FIRST, WEIGHT_ROW_STRIDE, WEIGHT_COLUMN_STRIDE, False
        )
        if scales_ptr is None:
            scales, scale_stride, input_scales = None, None, None
        else:
            scales, scale_stride, _ = locate(scales_ptr, table_ptr, expert, SCALE_FIRST, SCALE_STRIDE, 0, False)
            input_scales = tl.load(input_scales_ptr + first + down, mask=down < count, other=0.0)
        inputs, features = input_ptr + first.to(tl.int64) * input_stride, FEATURES - feature
        result = _multiply(
            inputs, input_stride, input_scales, count, weights, row_stride, column_stride, scales, scale_stride,
            feature, features, depth, INPUT_MAJOR, ROWS, TILE, STEP, WIDEN,
        )  # fmt: skip
        if GATED:
            up = _multiply(
                inputs, input_stride, input_scales, count, weights, row_stride, column_stride, scales, scale_stride,
                FEATURES + feature, features, depth, INPUT_MAJOR, ROWS, TILE, STEP, WIDEN,
            )  # fmt: skip
            result = activate(result, up, limit, False)
        out_ptrs = out_ptr + first.to(tl.int64) * FEATURES + feature + down[:, None] * FEATURES + across[None, :]
        tl.store(out_ptrs, result, mask=(down[:, None] < count) & (across[None, :] < features))
