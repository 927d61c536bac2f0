"""These kernels quantise rows symmetrically, to int8 or to e4m3 as the destination is."""

import triton
import triton.language as tl

from tilestep._device.cache import discard_rows
from tilestep._device.indexing import grid_stride_range
from tilestep._device.pdl import pdl_release, pdl_wait
from tilestep._device.quantize import encode, peak_bits, quantize_last_axis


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
def _store_block(ptrs: tl.tensor, live: tl.tensor, first: tl.tensor, codes: tl.tensor, COLUMNS: tl.constexpr) -> None:
    columns = first + tl.arange(0, codes.shape[1])[None, :]
    tl.store(ptrs[:, None] + columns, codes, mask=live[:, None] & (columns < COLUMNS))


@triton.jit
def quantize_rows(
    row_ptrs: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_rows: tl.tensor,
    live: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store codes and scales in the rows `out_rows`. That, `row_ptrs` and `live` have an entry for each row.

    With COLUMNS = 320 and GROUP_SIZE = 128 a row has three scales, and with GROUP_SIZE = 0 it has one.
    """
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    largest: tl.constexpr = 127.0 if dtype == tl.int8 else 448.0
    out_ptrs = out_ptr + out_rows * COLUMNS
    if GROUP_SIZE == 0 or GROUP_SIZE >= COLUMNS:
        head = _load_block(row_ptrs, live, 0, COLUMNS, BLOCK)
        bits = peak_bits(head, 1)
        for first in range(BLOCK, COLUMNS, BLOCK):
            bits = tl.maximum(bits, peak_bits(_load_block(row_ptrs, live, first, COLUMNS, BLOCK), 1))
        peaks = bits.to(tl.float32, bitcast=True)
        limits = tl.full(peaks.shape, largest, tl.float32)
        factors = tl.div_rn(limits, peaks)[:, None]
        _store_block(out_ptrs, live, 0, encode(head, factors, dtype), COLUMNS)
        for first in range(BLOCK, COLUMNS, BLOCK):
            values = _load_block(row_ptrs, live, first, COLUMNS, BLOCK)
            _store_block(out_ptrs, live, first, encode(values, factors, dtype), COLUMNS)
        tl.store(scales_ptr + out_rows, tl.div_rn(peaks, limits), mask=live)
    else:
        groups: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
        for first in range(0, COLUMNS, BLOCK):
            values = _load_block(row_ptrs, live, first, COLUMNS, BLOCK)
            grouped = tl.reshape(values, [values.shape[0], BLOCK // GROUP_SIZE, GROUP_SIZE])
            codes, scales = quantize_last_axis(grouped, dtype)
            _store_block(out_ptrs, live, first, tl.reshape(codes, values.shape), COLUMNS)
            _store_block(scales_ptr + out_rows * groups, live, first // GROUP_SIZE, scales, groups)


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
    GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    DISCARD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job quantises BLOCK_M rows: with 8, job 1 takes routes 8-15. It skips those with a negative expert."""
    # It releases before it waits, so that the second matmul can load weights while the first still runs.
    pdl_release(PDL)
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        routes = (job * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
        live = routes < num_routes
        if route_experts_ptr is not None:
            live = tl.load(route_experts_ptr + routes, mask=live, other=-1, cache_modifier=".cg") >= 0
        pdl_wait(PDL)
        quantize_rows(h_ptr + routes * h_stride, out_ptr, scales_ptr, routes, live, COLUMNS, GROUP_SIZE, BLOCK)
        if DISCARD:
            discard_rows(h_ptr + routes * h_stride, live, 0, COLUMNS, BLOCK)
