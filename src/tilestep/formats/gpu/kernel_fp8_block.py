"""The matmul steps for e4m3 blocks. A step lies within one block, and its product is scaled before it is added."""

from dataclasses import replace

import triton
import triton.language as tl

from tilestep._device.addresses import locate_part
from tilestep._device.math import dot_operand, to_bf16
from tilestep.formats.gpu import kernel_float
from tilestep.formats.gpu.kernel_float import load_columns, load_piece


@triton.jit
def _locate(weights: tl.tuple, expert_id: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """Find the rows and their scales. With 192 gate rows and blocks of 128, rows 0, 128, 192 and 320 start blocks."""
    side: tl.constexpr = FORMAT.format.block_n
    half: tl.constexpr = weights.gate_rows
    if half == 0:
        scale_rows = rows // side
    elif weights.interleaved:
        scale_rows = rows // (2 * side) + rows % 2 * ((half + side - 1) // side)
    else:
        scale_rows = tl.where(rows < half, rows, rows + (side - half % side) % side) // side
    ptr, row_stride, column_stride = locate_part(weights.parts[0], weights.table_ptr, expert_id)
    scales_ptr, scale_row_stride, scale_stride = locate_part(weights.parts[1], weights.table_ptr, expert_id)
    return ptr, row_stride, column_stride, scales_ptr + scale_rows * scale_row_stride, scale_stride


@triton.jit
def _find_rows(expert: tl.tuple, rows: tl.tensor) -> tl.tuple:
    return expert[0] + rows * expert[1], expert[2], expert[3], expert[4]


@triton.jit
def _start(row_starts: tl.tuple, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    ptrs, column_stride, scale_ptrs, scale_stride = row_starts
    return ptrs[:, None] + tl.arange(0, BLOCK_K)[None, :] * column_stride, column_stride, scale_ptrs, scale_stride


@triton.jit
def _load(
    cursor: tl.tuple,
    k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    scales = tl.load(cursor[2] + k // FORMAT.format.block_k * cursor[3])
    return load_columns(cursor[0], K - k, K % BLOCK_K != 0, EVICTION_POLICY), scales


@triton.jit
def _dot(acc: tl.tensor, tile: tl.tuple, inputs: tl.tensor, input_scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    product = tl.dot(dot_operand(tile[0]), dot_operand(inputs))
    return tl.fma(product, tile[1].to(tl.float32)[:, None] * input_scales[None, :], acc)


@triton.jit
def _advance(cursor: tl.tuple, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    return cursor[0] + BLOCK_K * cursor[1], cursor[1], cursor[2], cursor[3]


@triton.jit
def _block_scales(row_starts: tl.tuple, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    side: tl.constexpr = FORMAT.format.block_k
    blocks = tl.arange(0, (BLOCK_K + side - 1) // side)[None, :]
    return tl.load(row_starts[2][:, None] + blocks * row_starts[3], mask=blocks * side < K, other=0.0).to(tl.float32)


@triton.jit
def _load_piece(row_starts: tl.tuple, k: tl.tensor, K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    side: tl.constexpr = FORMAT.format.block_k
    scales = tl.load(row_starts[2][:, None] + k // side * row_starts[3], k < (K + side - 1) // side * side, 0.0)
    return load_piece(row_starts, k, K, FORMAT)[0], scales


@triton.jit
def _widen(piece: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    return to_bf16(piece[0], FORMAT.ptx), piece[1].to(tl.float32)


STEPS = replace(
    kernel_float.STEPS,
    locate=_locate,
    find_rows=_find_rows,
    start=_start,
    load=_load,
    dot=_dot,
    advance=_advance,
    block_scales=_block_scales,
    load_piece=_load_piece,
    widen=_widen,
    loads_scales=True,
)
