"""Symmetric int8 quantisation of rows."""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import jobs_of, release_next, wait_for_previous
from tilestep.moe.kernel_cache import discard_rows

# Adding 1.5 * 2**23 rounds half to even, on every back end.
_ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def _load_block(
    ptrs: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    columns = first + tl.arange(0, BLOCK)[None, :]
    # A last use, which also undoes the hint that kept h in the cache.
    return tl.load(
        ptrs[:, None] + columns,
        mask=live[:, None] & (columns < COLUMNS),
        other=0.0,
        eviction_policy="evict_first",
    ).to(tl.float32)


@triton.jit
def _peak_bits(values: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude, as bits: among those NaN is the largest, where a float maximum would drop it."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)


@triton.jit
def _store_block(
    ptrs: tl.tensor, live: tl.tensor, first: tl.tensor, values: tl.tensor, factors: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    columns = first + tl.arange(0, values.shape[1])[None, :]
    usable = (factors > 0) & (factors < float("inf"))
    # The rounded integer is the low byte of the sum.
    rounded = tl.where(usable[:, None], (values * factors[:, None] + _ROUNDER).to(tl.int32, bitcast=True), 0)
    tl.store(ptrs[:, None] + columns, rounded.to(tl.int8), mask=live[:, None] & (columns < COLUMNS))


@triton.jit
def quantize_rows(
    row_ptrs: tl.tensor,
    out_ptrs: tl.tensor,
    scale_ptrs: tl.tensor,
    live: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The arguments are vectors, with an entry for each row."""
    head = _load_block(row_ptrs, live, 0, COLUMNS, BLOCK)
    bits = _peak_bits(head)
    for first in range(BLOCK, COLUMNS, BLOCK):
        bits = tl.maximum(bits, _peak_bits(_load_block(row_ptrs, live, first, COLUMNS, BLOCK)))
    peaks = bits.to(tl.float32, bitcast=True)
    limits = tl.full(peaks.shape, 127.0, tl.float32)
    factors = tl.div_rn(limits, peaks)
    _store_block(out_ptrs, live, 0, head, factors, COLUMNS)
    for first in range(BLOCK, COLUMNS, BLOCK):
        _store_block(out_ptrs, live, first, _load_block(row_ptrs, live, first, COLUMNS, BLOCK), factors, COLUMNS)
    tl.store(scale_ptrs, tl.div_rn(peaks, limits), mask=live)


@triton.jit
def moe_requantize(
    h_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    jobs: tl.int32,
    total: tl.int32,
    h_stride: tl.int64,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DISCARD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A job quantises ROWS rows. With `experts`, it skips those whose entry is negative."""
    # Released first, so that the second matmul can load weights while the first is still running.
    release_next(CHAINED)
    first_job, end, step = jobs_of(jobs)
    for job in range(first_job, end, step):
        routes = (job * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        live = routes < total
        if experts_ptr is not None:
            live = tl.load(experts_ptr + routes, mask=live, other=-1, cache_modifier=".cg") >= 0
        wait_for_previous(CHAINED)
        quantize_rows(h_ptr + routes * h_stride, out_ptr + routes * COLUMNS, scales_ptr + routes, live, COLUMNS, BLOCK)
        if DISCARD:
            discard_rows(h_ptr + routes * h_stride, live, 0, COLUMNS, BLOCK)
