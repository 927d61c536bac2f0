"""Symmetric int8 quantisation of one row."""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import release_next, wait_for_previous

# Adding and subtracting 1.5 * 2**23 rounds half to even, on every back end.
_ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def _load_block(ptr: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = first + tl.arange(0, BLOCK)
    return tl.load(ptr + columns, mask=columns < COLUMNS, other=0.0).to(tl.float32)


@triton.jit
def _peak_bits(values: tl.tensor) -> tl.tensor:
    """The largest magnitude, as bits: among those NaN is the largest, where a float maximum would drop it."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit
def _store_block(
    ptr: tl.tensor, first: tl.tensor, values: tl.tensor, factor: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = first + tl.arange(0, BLOCK)
    usable = (factor > 0) & (factor < float("inf"))
    rounded = tl.where(usable, (values * factor + _ROUNDER) - _ROUNDER, 0.0)
    tl.store(ptr + columns, rounded.to(tl.int8), mask=columns < COLUMNS)


@triton.jit
def quantize_row(
    row_ptr: tl.tensor, out_ptr: tl.tensor, scale_ptr: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    head = _load_block(row_ptr, 0, COLUMNS, BLOCK)
    bits = _peak_bits(head)
    for first in range(BLOCK, COLUMNS, BLOCK):
        bits = tl.maximum(bits, _peak_bits(_load_block(row_ptr, first, COLUMNS, BLOCK)))
    peak = bits.to(tl.float32, bitcast=True)
    factor = tl.div_rn(127.0, peak)
    tl.store(scale_ptr, tl.div_rn(peak, 127.0))
    _store_block(out_ptr, 0, head, factor, COLUMNS, BLOCK)
    for first in range(BLOCK, COLUMNS, BLOCK):
        _store_block(out_ptr, first, _load_block(row_ptr, first, COLUMNS, BLOCK), factor, COLUMNS, BLOCK)


@triton.jit
def moe_requantize(
    h_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Quantise one route's SwiGLU output."""
    # Released first, so that the second matmul can fetch weights while the first is still running.
    release_next(CHAINED)
    route = tl.program_id(0).to(tl.int64)
    live = True if experts_ptr is None else tl.load(experts_ptr + route, cache_modifier=".cg") >= 0
    wait_for_previous(CHAINED)
    if live:
        quantize_row(h_ptr + route * COLUMNS, out_ptr + route * COLUMNS, scales_ptr + route, COLUMNS, BLOCK)
