"""The launches of `screened_logits`: round x, score every row in int8, find a floor, and rescore what may reach it."""

import triton
import triton.language as tl

from tilestep._device.cache import prefetch
from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_release, pdl_wait, pdl_wait_then_release
from tilestep._device.quantize import encode, peak_bits
from tilestep.linear.screen.bounds import FINE_STEPS

_FINE_STEPS = tl.constexpr(float(FINE_STEPS))
_RUN = tl.constexpr(16)  # Neighbouring rows that are rescored at once.
_BUCKETS, _DEPTH = tl.constexpr(128), tl.constexpr(16)


@triton.jit
def _load_columns(matrix: "tl.tuple", rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    ptrs = matrix.ptr + rows.to(tl.int64) * matrix.row_stride + columns.to(tl.int64) * matrix.column_stride
    return tl.load(ptrs, mask, 0.0).to(tl.float32)


@triton.jit
def screen_quantize(
    weight: "tl.tuple",
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    radii_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """Make one row of the head's copy."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = _load_columns(weight, row, columns, columns < HIDDEN)
    peak = peak_bits(values, 0).to(tl.float32, bitcast=True)
    factor, scale = tl.div_rn(127.0, peak), tl.div_rn(peak, 127.0)
    codes, steps = encode(values, factor, tl.int8), tl.where(factor < float("inf"), values * factor, 0.0)
    errors = steps - codes.to(tl.float32)
    error, length = tl.sqrt(tl.sum(errors * errors)), tl.sqrt(tl.sum(steps * steps))
    tl.store(codes_ptr + row * HIDDEN + columns, codes, columns < HIDDEN)
    tl.store(scales_ptr + row, scale)
    tl.store(radii_ptr + row, (error + SHARE * (length + error)) * 1.001 * scale)


@triton.jit
def screen_round(
    x: "tl.tuple",
    rounded_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Round token t to rows 2t and 2t + 1. With a step of 1, the value 3.25 becomes 3, and 64 parts in 254."""
    pdl_release(PDL)
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = _load_columns(x, token, columns, columns < HIDDEN)
    peak = peak_bits(values, 0).to(tl.float32, bitcast=True)
    factor, step = tl.div_rn(127.0, peak), tl.div_rn(peak, 127.0)
    scaled = tl.where(factor < float("inf"), values * factor, 0.0)
    coarse = encode(values, factor, tl.int8)
    fine = encode(scaled - coarse.to(tl.float32), tl.full([], _FINE_STEPS, tl.float32), tl.int8)
    tl.store(rounded_ptr + 2 * token * HIDDEN + columns, coarse, columns < HIDDEN)
    tl.store(rounded_ptr + (2 * token + 1) * HIDDEN + columns, fine, columns < HIDDEN)
    tl.store(steps_ptr + token, step)
    tl.store(lengths_ptr + token, tl.sqrt(tl.sum(scaled * scaled)) * step)


@triton.jit
def screen_score(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    radii_ptr: tl.tensor,
    rounded_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    block_floors_ptr: tl.tensor,
    out: "tl.tuple",
    num_tokens: tl.int32,
    ROWS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCHING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store BLOCK_N rough logits of BLOCK_M tokens, and each token's floor: what one of these rows is sure to reach."""
    blocks: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    token_blocks = tl.cdiv(num_tokens, BLOCK_M)
    first_token, block = (tl.program_id(0) % token_blocks * BLOCK_M).to(tl.int64), tl.program_id(0) // token_blocks
    tokens, halves = first_token + tl.arange(0, BLOCK_M), 2 * first_token + tl.arange(0, 2 * BLOCK_M)
    outputs, live, columns = block * BLOCK_N + tl.arange(0, BLOCK_N), tokens < num_tokens, tl.arange(0, BLOCK_K)
    rows = tl.minimum(outputs, ROWS - 1).to(tl.int64)
    if PREFETCHING > 0:  # The first programs would otherwise wait with nothing in flight.
        lines = tl.arange(0, 4)[None, :] * 128
        prefetch(codes_ptr + rows[:, None] * HIDDEN + lines, (lines < HIDDEN) & (tl.program_id(0) < PREFETCHING))
    pdl_wait_then_release(PDL)
    scales, radii = tl.load(scales_ptr + rows), tl.load(radii_ptr + rows)
    steps, lengths = tl.load(steps_ptr + tokens, live, 0.0), tl.load(lengths_ptr + tokens, live, 0.0)
    acc = tl.zeros([BLOCK_N, 2 * BLOCK_M], tl.int32)
    for first in range(0, HIDDEN, BLOCK_K):
        inside = first + columns < HIDDEN if HIDDEN % BLOCK_K else columns >= 0
        codes = tl.load(codes_ptr + rows[:, None] * HIDDEN + (first + columns)[None, :], inside[None, :], 0)
        x_ptrs = rounded_ptr + halves[None, :] * HIDDEN + (first + columns)[:, None]
        x = tl.load(x_ptrs, (halves < 2 * num_tokens)[None, :] & inside[:, None], 0)
        acc = tl.dot(codes, x, acc, out_dtype=tl.int32)
    coarse, fine = tl.split(tl.reshape(acc.to(tl.float32), [BLOCK_N, BLOCK_M, 2]))
    rough = (coarse + fine * (1.0 / _FINE_STEPS)) * scales[:, None] * steps[None, :]
    out_ptrs = out.ptr + tokens[None, :] * out.row_stride + outputs[:, None].to(tl.int64) * out.column_stride
    tl.store(out_ptrs, narrow(rough, out.ptr.dtype.element_ty), live[None, :] & (outputs < ROWS)[:, None])
    lowest = rough - radii[:, None] * lengths[None, :]
    floors = tl.max(tl.where(lowest == lowest, lowest, float("-inf")), 0)
    tl.store(block_floors_ptr + tokens * blocks + block, floors, live)


@triton.jit
def screen_floor(
    block_floors_ptr: tl.tensor, floors_ptr: tl.tensor, top_k: tl.int32, BLOCKS: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Store a value that `top_k` different rows of a token are sure to reach.

    Block b is in bucket b % 128, and a bucket has its best block's floor. The result is the top_k-th best of those.
    """
    token, best = tl.program_id(0).to(tl.int64), tl.full([_DEPTH, _BUCKETS], float("-inf"), tl.float32)
    lanes = tl.arange(0, _DEPTH)[:, None] * _BUCKETS + tl.arange(0, _BUCKETS)[None, :]
    pdl_wait_then_release(PDL)
    for first in range(0, BLOCKS, _DEPTH * _BUCKETS):
        ptrs = block_floors_ptr + token * BLOCKS + first + lanes
        best = tl.maximum(best, tl.load(ptrs, first + lanes < BLOCKS, float("-inf")))
    buckets = tl.max(best, 0)
    if top_k > 1:
        reached = tl.sum((buckets[:, None] >= buckets[None, :]).to(tl.int32), 0)
        buckets = tl.where(reached >= top_k, buckets, float("-inf"))
    tl.store(floors_ptr + token, tl.max(buckets))


@triton.jit
def screen_rescore(
    x: "tl.tuple",
    weight: "tl.tuple",
    radii_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    floors_ptr: tl.tensor,
    out: "tl.tuple",
    ROWS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RUNS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROUNDING: tl.constexpr,
    TINY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute again, exactly, those of one token's logits that could reach its floor, among RUNS runs of 16 rows.

    Common tokens have low numbers, so a token's programs take the runs in turn. With 122 programs, program 1 has rows
    16-31, 1,968-1,983 and so on. It reads only the rows that are in doubt, a run at a time.
    """
    programs: tl.constexpr = (ROWS + RUNS * _RUN - 1) // (RUNS * _RUN)
    token, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    runs, within = tl.arange(0, RUNS), tl.arange(0, _RUN)
    rows = (runs[:, None] * programs + program) * _RUN + within[None, :]
    pdl_wait_then_release(PDL)
    rough, length = _load_columns(out, token, rows, rows < ROWS), tl.load(lengths_ptr + token)
    bounds = tl.load(radii_ptr + rows, rows < ROWS, 0.0) * length
    floor = tl.load(floors_ptr + token)
    highest = rough + bounds + ROUNDING * (tl.abs(rough) + bounds + tl.abs(floor) + TINY)
    listed = (rows < ROWS) & ~(highest < floor)
    # A token of zeros, or one with a NaN, already has its logits.
    masks = tl.where(length > 0, tl.sum(listed.to(tl.int32) << within[None, :], 1), 0)
    # One minimum finds the next run that has any row in doubt, and in its low bits those rows.
    none: tl.constexpr = RUNS * 2**16
    entries = tl.where(masks != 0, runs << _RUN | masks, none)
    entry = tl.min(entries)
    while entry < none:
        own, chosen = ((entry >> _RUN) * programs + program) * _RUN + within, (entry >> within & 1) != 0
        exact = tl.zeros([_RUN], tl.float32)
        for first in range(0, HIDDEN, CHUNK):
            columns = first + tl.arange(0, CHUNK)[None, :]
            weights = _load_columns(weight, own[:, None], columns, chosen[:, None] & (columns < HIDDEN))
            exact += tl.sum(weights * _load_columns(x, token, columns, columns < HIDDEN), 1)
        out_ptrs = out.ptr + token * out.row_stride + own.to(tl.int64) * out.column_stride
        tl.store(out_ptrs, narrow(exact, out.ptr.dtype.element_ty), chosen)
        entry = tl.min(tl.where(entries > entry, entries, none))
