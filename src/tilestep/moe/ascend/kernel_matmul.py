"""Ascend's matrix core wants whole tiles, so its grouped matmul takes rows that are sorted by expert."""

import triton
import triton.language as tl

from tilestep._device.addresses import locate
from tilestep._device.indexing import grid_stride_range
from tilestep._device.tiles import load_tile
from tilestep.moe.common.kernel_activations import activate


@triton.jit
def _find_tile(
    row_ends_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    tile: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    SEARCH_STEP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the tile's expert, its first row, and the number of that expert's rows from there on."""
    expert, step = tile * 0, tl.full([], SEARCH_STEP, tl.int32)
    while step > 0:  # Unrolled, this takes the compiler exponential time.
        later = expert + step
        expert = tl.where(tl.load(tile_ends_ptr + tl.minimum(later, NUM_EXPERTS) - 1) <= tile, later, expert)
        step //= 2
    previous, follows = tl.maximum(expert - 1, 0), tl.minimum(expert, 1)
    first = follows * tl.load(row_ends_ptr + previous) + (tile - follows * tl.load(tile_ends_ptr + previous)) * BLOCK_M
    return expert, first, tl.load(row_ends_ptr + expert) - first


@triton.jit
def _multiply(
    input_ptr: tl.tensor,
    input_stride: tl.tensor,
    input_scales: tl.tensor,
    count: tl.tensor,
    weight_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    scale_ptr: tl.tensor,
    scale_stride: tl.tensor,
    bias_ptr: tl.tensor,
    bias_stride: tl.tensor,
    first: tl.tensor,
    num_columns: tl.tensor,
    k_size: tl.tensor,
    ROW_STEP: tl.constexpr,
    INPUT_MAJOR: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return the scaled fp32 product, [BLOCK_M, BLOCK_N], of `count` inputs and `num_columns` weight rows.

    Those start at `first`, and are ROW_STEP apart.
    """
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32 if scale_ptr is None else tl.int32)
    first = first.to(tl.int64)
    for k in range(0, k_size, BLOCK_K):
        inputs = load_tile(input_ptr + k, input_stride, 1, count, k_size - k, BLOCK_M, BLOCK_K)
        corner = weight_ptr + first * row_stride + k * column_stride
        if INPUT_MAJOR:
            weights = load_tile(corner, column_stride, row_stride, k_size - k, num_columns, BLOCK_K, BLOCK_N)
        else:
            step = row_stride * ROW_STEP
            weights = tl.trans(load_tile(corner, step, column_stride, num_columns, k_size - k, BLOCK_N, BLOCK_K))
        acc = tl.dot(inputs, weights, acc, input_precision="ieee", out_dtype=acc.dtype)
    result = acc.to(tl.float32)
    lanes = tl.arange(0, BLOCK_N)
    rows = first + lanes.to(tl.int64) * ROW_STEP
    if scale_ptr is not None:
        scales = tl.load(scale_ptr + rows * scale_stride, mask=lanes < num_columns, other=0.0)
        result = result * scales.to(tl.float32)[None, :] * input_scales[:, None]
    if bias_ptr is not None:
        result += tl.load(bias_ptr + rows * bias_stride, mask=lanes < num_columns, other=0.0).to(tl.float32)[None, :]
    return result


@triton.jit
def ascend_moe_matmul(
    input_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    table_ptr: tl.tensor,
    row_ends_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_routes: tl.int32,
    n_blocks: tl.int32,
    k_size: tl.int32,
    limit: tl.float32,
    input_stride: tl.int64,
    WEIGHT_EXPERT_STRIDE: tl.constexpr,
    WEIGHT_TABLE_OFFSET: tl.constexpr,
    WEIGHT_ROW_STRIDE: tl.constexpr,
    WEIGHT_COLUMN_STRIDE: tl.constexpr,
    SCALE_EXPERT_STRIDE: tl.constexpr,
    SCALE_TABLE_OFFSET: tl.constexpr,
    SCALE_ROW_STRIDE: tl.constexpr,
    BIAS_EXPERT_STRIDE: tl.constexpr,
    BIAS_TABLE_OFFSET: tl.constexpr,
    BIAS_ROW_STRIDE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    SEARCH_STEP: tl.constexpr,
    N: tl.constexpr,
    INPUT_MAJOR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROW_STEP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A job is one tile of an expert's inputs by BLOCK_N outputs. With no ends, expert 0 takes all `num_routes` rows.

    With BLOCK_M = 16, `row_ends` [20, 25], `tile_ends` [2, 3] and two blocks of outputs, jobs 2 and 3 take rows 16-19
    for expert 0, and jobs 4 and 5 take rows 20-24 for expert 1. ROW_STEP is 2 if gate and up rows alternate.

    `n_blocks` is not a constant, since the compiler fails on a constant offset from an address in a table.
    """
    down, across = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    tiles = (num_routes + BLOCK_M - 1) // BLOCK_M if tile_ends_ptr is None else tl.load(tile_ends_ptr + NUM_EXPERTS - 1)
    first_job, end, step = grid_stride_range(tiles * n_blocks)
    for job in range(first_job, end, step):
        tile, column = job // n_blocks, job % n_blocks * BLOCK_N
        if tile_ends_ptr is None:
            expert, first, count = tile * 0, tile * BLOCK_M, num_routes - tile * BLOCK_M
        else:
            expert, first, count = _find_tile(row_ends_ptr, tile_ends_ptr, tile, NUM_EXPERTS, SEARCH_STEP, BLOCK_M)
        weights, row_stride, column_stride = locate(
            weight_ptr, table_ptr, expert, WEIGHT_EXPERT_STRIDE, WEIGHT_TABLE_OFFSET, WEIGHT_ROW_STRIDE,
            WEIGHT_COLUMN_STRIDE, False,
        )  # fmt: skip
        if scale_ptr is None:
            scales, scale_stride, input_scales = None, None, None
        else:
            scales, scale_stride, _ = locate(
                scale_ptr, table_ptr, expert, SCALE_EXPERT_STRIDE, SCALE_TABLE_OFFSET, SCALE_ROW_STRIDE, 0, False
            )
            input_scales = tl.load(input_scales_ptr + first + down, mask=down < count, other=0.0)
        if bias_ptr is None:
            biases, bias_stride = None, None
        else:
            biases, bias_stride, _ = locate(
                bias_ptr, table_ptr, expert, BIAS_EXPERT_STRIDE, BIAS_TABLE_OFFSET, BIAS_ROW_STRIDE, 0, False
            )
        inputs, num_columns = input_ptr + first.to(tl.int64) * input_stride, N - column
        result = _multiply(
            inputs, input_stride, input_scales, count, weights, row_stride, column_stride, scales, scale_stride, biases,
            bias_stride, column * ROW_STEP, num_columns, k_size, ROW_STEP, INPUT_MAJOR, BLOCK_N, BLOCK_M, BLOCK_K,
        )  # fmt: skip
        if GATED:
            up = _multiply(
                inputs, input_stride, input_scales, count, weights, row_stride, column_stride, scales, scale_stride,
                biases, bias_stride, N + column if ROW_STEP == 1 else 2 * column + 1, num_columns, k_size, ROW_STEP,
                INPUT_MAJOR, BLOCK_N, BLOCK_M, BLOCK_K,
            )  # fmt: skip
            result = activate(result, up, limit, ACTIVATION, False)
        elif ACTIVATION is not None:
            result = activate(result, None, limit, ACTIVATION, False)
        out_ptrs = out_ptr + first.to(tl.int64) * N + column + down[:, None] * N + across[None, :]
        tl.store(out_ptrs, result, mask=(down[:, None] < count) & (across[None, :] < num_columns))
