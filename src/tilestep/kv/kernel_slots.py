"""The slot kernel: a program takes one tile of the destination for one group, padding included."""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import load_index, take_turn

_INT32_MAX = tl.constexpr(2**31 - 1)
_NEAR = tl.constexpr(32)  # A warp's worth of starts, which are counted with no barrier.


@triton.jit
def _load_starts(starts_ptr: tl.tensor, places: tl.tensor, stride: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Engines pad the list with -1. Taking that for a start past every token keeps the list in order."""
    starts = tl.load(starts_ptr + places.to(tl.int64) * stride, mask=places <= rows, other=_INT32_MAX)
    return tl.where((starts < 0) & (places > 0), _INT32_MAX, starts)


@triton.jit
def _count_passed(starts: tl.tensor, first: tl.tensor, TOKENS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """How many of `starts` are at or before the tile's first token, and its last, in one reduction."""
    counts = tl.sum((starts <= first).to(tl.int32) + ((starts < first + TOKENS).to(tl.int32) << 16))
    return counts & 0xFFFF, counts >> 16


@triton.jit
def _find_requests(
    starts_ptr: tl.tensor,
    starts_stride: tl.tensor,
    mapping_ptr: tl.tensor,
    mapping_stride: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    sample_step: tl.tensor,
    TOKENS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> tl.tensor:
    """The table row of each token from `first`, or -1.

    A token's batch row is one less than the number of starts at or before it. One or two wide loads bound that
    number for the whole tile, which settles it inside a long request. Bisection does the rest, on cached lines.
    """
    sampled = _load_starts(starts_ptr, tl.arange(0, SAMPLES) * sample_step, starts_stride, rows)
    by_first, by_last = _count_passed(sampled, first, TOKENS)
    fewest, most = tl.maximum((by_first - 1) * sample_step + 1, 0), tl.minimum(by_last * sample_step, rows + 1)
    if (sample_step > 1) & (most > fewest) & (most - fewest <= _NEAR):
        near = _load_starts(starts_ptr, fewest + tl.arange(0, _NEAR), starts_stride, rows)
        by_first, by_last = _count_passed(near, first, TOKENS)
        fewest, most = fewest + by_first, fewest + by_last

    tokens = first + tl.arange(0, TOKENS)
    passed = tl.zeros([TOKENS], tl.int32) + fewest
    span = most - fewest
    while span > 0:
        step = (span + 1) // 2
        start = _load_starts(starts_ptr, passed + step - 1, starts_stride, rows)
        passed += tl.where(start <= tokens, step, 0)
        span -= step
    listed = (passed > 0) & (passed <= rows)
    if mapping_ptr is None:
        requests = tl.where(listed, passed - 1, -1).to(tl.int64)
    else:
        requests = load_index(mapping_ptr, passed - 1, mapping_stride, listed, -1)
    ends = tl.load(starts_ptr + passed.to(tl.int64) * starts_stride, mask=listed, other=-1)
    return tl.where(ends < 0, -1, requests)


@triton.jit
def _gather_windowed(
    table_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    columns: tl.tensor,
    request: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Entries from one contiguous window of one row, and which tokens that window served."""
    row = tl.min(tl.where(live, request, _INT32_MAX))
    in_row = live & (request == row)
    first = tl.min(tl.where(in_row, column, columns))
    wanted = first + tl.arange(0, WINDOW)
    window = load_index(table_ptr + row.to(tl.int64) * row_stride, wanted, column_stride, wanted < columns, -1)
    served = in_row & (column - first < WINDOW)
    return tl.gather(window, tl.where(served, column - first, 0), 0), served


@triton.jit
def _group_slots(
    table_ptr: tl.tensor,
    table_rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    request: tl.tensor,
    position: tl.tensor,
    cp_rank: tl.tensor,
    KERNEL_BLOCK: tl.constexpr,
    CP_SIZE: tl.constexpr,
    CP_INTERLEAVE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    live = (request >= 0) & (request < table_rows) & (position >= 0)
    # Constant divisors on a value known not to be negative compile to shifts and multiplications.
    position = tl.maximum(position, 0)
    if CP_SIZE > 1:
        # The interleave divides the block size, so whole turns can be counted without regard to blocks.
        turn = position // CP_INTERLEAVE
        live &= turn % CP_SIZE == cp_rank
        position = turn // CP_SIZE * CP_INTERLEAVE + position % CP_INTERLEAVE
    column = position // KERNEL_BLOCK
    live &= column < columns
    entry_ptrs = table_ptr + request * row_stride + column * column_stride
    if WINDOW > 0:
        near, served = _gather_windowed(
            table_ptr,
            row_stride,
            column_stride,
            columns.to(tl.int32),
            request.to(tl.int32),
            column.to(tl.int32),
            live,
            WINDOW,
        )
        entry = tl.where(served, near, tl.load(entry_ptrs, mask=live & ~served, other=-1))
    else:
        entry = tl.load(entry_ptrs, mask=live, other=-1).to(tl.int64)
    return tl.where((entry >= 0) & (entry <= _INT32_MAX), entry * KERNEL_BLOCK + position % KERNEL_BLOCK, -1)


@triton.jit
def slot_mappings(
    table_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    mapping_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.int32,
    slots: tl.int32,
    rows: tl.int32,
    sample_step: tl.int32,
    cp_rank: tl.int32,
    table_rows: tl.int32,
    starts_stride: tl.int64,
    positions_stride: tl.int64,
    mapping_stride: tl.int64,
    out_group_stride: tl.int64,
    out_stride: tl.int64,
    column_stride: tl.int64,
    offsets: "tl.tuple",  # Quoted, since Triton for Ascend imports this file and has no tuples.
    columns: "tl.tuple",
    row_strides: "tl.tuple",
    GROUPS: tl.constexpr,
    KERNEL_BLOCKS: tl.constexpr,
    CP_SIZES: tl.constexpr,
    ENABLED: tl.constexpr,
    CP_INTERLEAVE: tl.constexpr,
    TOKENS: tl.constexpr,
    SAMPLES: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    first = tl.program_id(0) * TOKENS
    indices = first + tl.arange(0, TOKENS)
    result = tl.full([TOKENS], -1, tl.int64)
    if first < tokens:
        position = load_index(positions_ptr, indices, positions_stride, indices < tokens, -1)
        request = _find_requests(
            starts_ptr, starts_stride, mapping_ptr, mapping_stride, first, rows, sample_step, TOKENS, SAMPLES
        )
        for group in tl.static_range(GROUPS):
            if ENABLED[group]:
                if tl.program_id(1) == group:
                    result = _group_slots(
                        table_ptr + offsets[group], table_rows, columns[group], row_strides[group], column_stride,
                        request, position, cp_rank, KERNEL_BLOCKS[group], CP_SIZES[group], CP_INTERLEAVE, WINDOW,
                    )  # fmt: skip
    if out_ptr.dtype.element_ty == tl.int32:
        result = tl.where(result <= _INT32_MAX, result, -1)
    out_ptr += tl.program_id(1).to(tl.int64) * out_group_stride
    tl.store(out_ptr + indices.to(tl.int64) * out_stride, result, mask=indices < slots)
