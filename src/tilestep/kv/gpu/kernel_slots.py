"""The slot kernel: a program takes one tile of the destination for one group, padding included."""

import triton
import triton.language as tl

from tilestep._device.indexing import load_index
from tilestep._device.pdl import pdl_wait_then_release

_INT32_MAX = tl.constexpr(2**31 - 1)
_NEAR = tl.constexpr(32)  # One warp can count this many starts, with no barrier.


@triton.jit
def _load_starts(starts_ptr: tl.tensor, places: tl.tensor, stride: tl.tensor, num_reqs: tl.tensor) -> tl.tensor:
    """Load entries of `query_start_loc`. Its padding of -1 reads as a start past every token, to keep the order."""
    starts = tl.load(starts_ptr + places.to(tl.int64) * stride, mask=places <= num_reqs, other=_INT32_MAX)
    return tl.where((starts < 0) & (places > 0), _INT32_MAX, starts)


@triton.jit
def _count_passed(starts: tl.tensor, first: tl.tensor, BLOCK_T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """How many of `starts` are at or before the tile's first token, and its last, in one reduction."""
    counts = tl.sum((starts <= first).to(tl.int32) + ((starts < first + BLOCK_T).to(tl.int32) << 16))
    return counts & 0xFFFF, counts >> 16


@triton.jit
def _find_requests(
    starts_ptr: tl.tensor,
    starts_stride: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    idx_mapping_stride: tl.tensor,
    first: tl.tensor,
    num_reqs: tl.tensor,
    sample_step: tl.tensor,
    BLOCK_T: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> tl.tensor:
    """The table row of each token from `first`, or -1.

    A token's batch row is one less than the number of starts at or before it: with starts [0, 5, 9], token 6 has
    passed two and is in row 1. One or two wide loads bound that number for the whole tile. Inside a long request the
    bounds meet. Otherwise bisection does the rest, on cache lines that those loads brought in.
    """
    sampled = _load_starts(starts_ptr, tl.arange(0, SAMPLES) * sample_step, starts_stride, num_reqs)
    by_first, by_last = _count_passed(sampled, first, BLOCK_T)
    fewest, most = tl.maximum((by_first - 1) * sample_step + 1, 0), tl.minimum(by_last * sample_step, num_reqs + 1)
    if (sample_step > 1) & (most > fewest) & (most - fewest <= _NEAR):
        near = _load_starts(starts_ptr, fewest + tl.arange(0, _NEAR), starts_stride, num_reqs)
        by_first, by_last = _count_passed(near, first, BLOCK_T)
        fewest, most = fewest + by_first, fewest + by_last

    tokens = first + tl.arange(0, BLOCK_T)
    passed = tl.zeros([BLOCK_T], tl.int32) + fewest
    span = most - fewest
    while span > 0:
        step = (span + 1) // 2
        start = _load_starts(starts_ptr, passed + step - 1, starts_stride, num_reqs)
        passed += tl.where(start <= tokens, step, 0)
        span -= step
    in_range = (passed > 0) & (passed <= num_reqs)
    if idx_mapping_ptr is None:
        requests = tl.where(in_range, passed - 1, -1).to(tl.int64)
    else:
        requests = load_index(idx_mapping_ptr, passed - 1, idx_mapping_stride, in_range, -1)
    ends = tl.load(starts_ptr + passed.to(tl.int64) * starts_stride, mask=in_range, other=-1)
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
            table_ptr, row_stride, column_stride, columns.to(tl.int32), request.to(tl.int32), column.to(tl.int32), live,
            WINDOW,
        )  # fmt: skip
        entry = tl.where(served, near, tl.load(entry_ptrs, mask=live & ~served, other=-1))
    else:
        entry = tl.load(entry_ptrs, mask=live, other=-1).to(tl.int64)
    return tl.where((entry >= 0) & (entry <= _INT32_MAX), entry * KERNEL_BLOCK + position % KERNEL_BLOCK, -1)


@triton.jit
def slot_mappings(
    table_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_slots: tl.int32,
    num_reqs: tl.int32,
    sample_step: tl.int32,
    cp_rank: tl.int32,
    table_rows: tl.int32,
    starts_stride: tl.int64,
    positions_stride: tl.int64,
    idx_mapping_stride: tl.int64,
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
    BLOCK_T: tl.constexpr,
    SAMPLES: tl.constexpr,
    WINDOW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Turn positions into slots, and pad the rest of the destination with -1.

    With BLOCK_T = 128, 200 tokens, 512 slots and two groups, the grid is 4 x 2. Program (1, g) looks up tokens 128-199
    in group g's table and pads slots 200-255. Programs (2, g) and (3, g) only pad.
    """
    pdl_wait_then_release(PDL)
    first = tl.program_id(0) * BLOCK_T
    indices = first + tl.arange(0, BLOCK_T)
    result = tl.full([BLOCK_T], -1, tl.int64)
    if first < num_tokens:
        position = load_index(positions_ptr, indices, positions_stride, indices < num_tokens, -1)
        request = _find_requests(
            starts_ptr, starts_stride, idx_mapping_ptr, idx_mapping_stride, first, num_reqs, sample_step, BLOCK_T,
            SAMPLES,
        )  # fmt: skip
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
    tl.store(out_ptr + indices.to(tl.int64) * out_stride, result, mask=indices < num_slots)
