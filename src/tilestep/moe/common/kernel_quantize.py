"""Symmetric int8 quantisation of rows."""

import triton
import triton.language as tl

from tilestep._device.cache import discard_rows
from tilestep._device.indexing import grid_stride_range
from tilestep._device.pdl import pdl_release, pdl_wait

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
    # This is the rows' last use, so the policy also undoes the hint that kept them in the L2 cache.
    return tl.load(
        ptrs[:, None] + columns,
        mask=live[:, None] & (columns < COLUMNS),
        other=0.0,
        eviction_policy="evict_first",
    ).to(tl.float32)


@triton.jit
def _peak_bits(values: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude, as bits. Compared so, NaN is the largest, where a float maximum would drop it."""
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
    """Store int8 rows and their scales. The pointers and `live` are vectors, with an entry for each row."""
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
    route_experts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    jobs: tl.int32,
    num_routes: tl.int32,
    h_stride: tl.int64,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DISCARD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job quantises ROWS rows, so with ROWS = 8 job 1 takes routes 8-15. It skips those with a negative expert."""
    # It releases before it waits, so that the second matmul can load weights while the first still runs.
    pdl_release(PDL)
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        routes = (job * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        live = routes < num_routes
        if route_experts_ptr is not None:
            live = tl.load(route_experts_ptr + routes, mask=live, other=-1, cache_modifier=".cg") >= 0
        pdl_wait(PDL)
        quantize_rows(h_ptr + routes * h_stride, out_ptr + routes * COLUMNS, scales_ptr + routes, live, COLUMNS, BLOCK)
        if DISCARD:
            discard_rows(h_ptr + routes * h_stride, live, 0, COLUMNS, BLOCK)
