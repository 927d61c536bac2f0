"""The matmul steps for weights that a matrix instruction takes as they are stored."""

import triton
import triton.language as tl

from tilestep._device.addresses import locate_part
from tilestep._device.math import dot_operand, to_bf16
from tilestep.formats.gpu.steps import MatmulSteps


@triton.jit
def _locate(weights: tl.tuple, expert_id: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    return locate_part(weights.parts[0], weights.table_ptr, expert_id)


@triton.jit
def _find_rows(expert: tl.tuple, rows: tl.tensor) -> tl.tuple:
    ptr, row_stride, column_stride = expert[0], expert[1], expert[2]
    return ptr + rows * row_stride, column_stride


@triton.jit
def _start(row_starts: tl.tuple, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    ptrs, column_stride = row_starts
    return ptrs[:, None] + tl.arange(0, BLOCK_K)[None, :] * column_stride, column_stride


@triton.jit
def load_columns(ptrs: tl.tensor, left: tl.tensor, RAGGED: tl.constexpr, EVICTION_POLICY: tl.constexpr) -> tl.tensor:
    """A tile with zeros after its first `left` columns. Unless it is RAGGED, all its columns exist."""
    if RAGGED:
        tile = tl.load(ptrs, tl.arange(0, ptrs.shape[1])[None, :] < left, 0.0, eviction_policy=EVICTION_POLICY)
    else:
        tile = tl.load(ptrs, eviction_policy=EVICTION_POLICY)
    return tile


@triton.jit
def _load(
    cursor: tl.tuple,
    k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    return load_columns(cursor[0], K - k, K % BLOCK_K != 0, EVICTION_POLICY)


@triton.jit
def _dot(acc: tl.tensor, tile: tl.tensor, inputs: tl.tensor, input_scales: None, FORMAT: tl.constexpr) -> tl.tensor:
    return tl.dot(dot_operand(tile), dot_operand(inputs), acc, input_precision="ieee", out_dtype=acc.dtype)


@triton.jit
def _advance(cursor: tl.tuple, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    return cursor[0] + BLOCK_K * cursor[1], cursor[1]


@triton.jit
def _finish(acc: tl.tensor, expert: tl.tuple) -> tl.tensor:
    return acc


@triton.jit
def _block_scales(row_starts: tl.tuple, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    return tl.full([row_starts[0].shape[0], 1], 1.0, tl.float32)


@triton.jit
def load_piece(row_starts: tl.tuple, k: tl.tensor, K: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    ptrs, column_stride = row_starts[0][:, None], row_starts[1]
    first = k // FORMAT.format.weights_per_element
    columns = tl.arange(0, 128 // ptrs.dtype.element_ty.primitive_bitwidth)[None, :]
    return (tl.load(ptrs + (first + columns) * column_stride, k < K, 0.0, eviction_policy="evict_first"),)


@triton.jit
def _widen(piece: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    return to_bf16(piece[0], FORMAT.ptx), 1.0


STEPS = MatmulSteps(
    name="float", locate=_locate, find_rows=_find_rows, start=_start, load=_load, dot=_dot, advance=_advance,
    finish=_finish, block_scales=_block_scales, load_piece=load_piece, widen=_widen,
)  # fmt: skip
