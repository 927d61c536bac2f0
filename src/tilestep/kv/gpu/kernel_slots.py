"""The slot kernel: a program takes one tile of the destination for one group, padding included.

`launcher.py` describes the tuples. Their annotations are quoted, since Triton for Ascend imports this file.
"""

import triton
import triton.language as tl

from tilestep._device.indexing import load_index
from tilestep._device.pdl import pdl_wait_then_release

_INT32_MAX = tl.constexpr(2**31 - 1)
_NEAR = tl.constexpr(32)  # One warp can count this many starts, with no barrier.


@triton.jit
def _load_starts(batch: "tl.tuple", places: tl.tensor) -> tl.tensor:
    """Load entries of `query_start_loc`. Its padding of -1 reads as a start past every token, to keep the order."""
    listed = places <= batch.num_reqs
    starts = tl.load(batch.starts.ptr + places.to(tl.int64) * batch.starts.stride, mask=listed, other=_INT32_MAX)
    return tl.where((starts < 0) & (places > 0), _INT32_MAX, starts)


@triton.jit
def _count_passed(starts: tl.tensor, first: tl.tensor, BLOCK_T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """How many of `starts` are at or before the tile's first token, and its last, in one reduction."""
    counts = tl.sum((starts <= first).to(tl.int32) + ((starts < first + BLOCK_T).to(tl.int32) << 16))
    return counts & 0xFFFF, counts >> 16


@triton.jit
def _find_requests(batch: "tl.tuple", first: tl.tensor, BLOCK_T: tl.constexpr) -> tl.tensor:
    """The table row of each token from `first`, or -1.

    A token's batch row is one less than the number of starts at or before it: with starts [0, 5, 9], token 6 has
    passed two and is in row 1. One or two wide loads bound that number for the whole tile. Inside a long request the
    bounds meet. Otherwise bisection does the rest, on cache lines that those loads brought in.
    """
    sampled = _load_starts(batch, tl.arange(0, batch.samples) * batch.sample_step)
    by_first, by_last = _count_passed(sampled, first, BLOCK_T)
    fewest = tl.maximum((by_first - 1) * batch.sample_step + 1, 0)
    most = tl.minimum(by_last * batch.sample_step, batch.num_reqs + 1)
    if (batch.sample_step > 1) & (most > fewest) & (most - fewest <= _NEAR):
        near = _load_starts(batch, fewest + tl.arange(0, _NEAR))
        by_first, by_last = _count_passed(near, first, BLOCK_T)
        fewest, most = fewest + by_first, fewest + by_last

    tokens = first + tl.arange(0, BLOCK_T)
    passed = tl.zeros([BLOCK_T], tl.int32) + fewest
    span = most - fewest
    while span > 0:
        step = (span + 1) // 2
        start = _load_starts(batch, passed + step - 1)
        passed += tl.where(start <= tokens, step, 0)
        span -= step
    in_range = (passed > 0) & (passed <= batch.num_reqs)
    if batch.idx_mapping.ptr is None:
        requests = tl.where(in_range, passed - 1, -1).to(tl.int64)
    else:
        requests = load_index(batch.idx_mapping.ptr, passed - 1, batch.idx_mapping.stride, in_range, -1)
    ends = tl.load(batch.starts.ptr + passed.to(tl.int64) * batch.starts.stride, mask=in_range, other=-1)
    return tl.where(ends < 0, -1, requests)


@triton.jit
def _gather_windowed(
    tables: "tl.tuple", group: "tl.tuple", request: tl.tensor, column: tl.tensor, live: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Entries from one contiguous window of one row, and which tokens that window served."""
    columns, request, column = group.columns.to(tl.int32), request.to(tl.int32), column.to(tl.int32)
    row = tl.min(tl.where(live, request, _INT32_MAX))
    in_row = live & (request == row)
    first = tl.min(tl.where(in_row, column, columns))
    wanted = first + tl.arange(0, WINDOW)
    row_ptr = tables.ptr + group.offset + row.to(tl.int64) * group.row_stride
    window = load_index(row_ptr, wanted, tables.column_stride, wanted < columns, -1)
    served = in_row & (column - first < WINDOW)
    return tl.gather(window, tl.where(served, column - first, 0), 0), served


@triton.jit
def _group_slots(
    tables: "tl.tuple", group: "tl.tuple", request: tl.tensor, position: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    table_ptr = tables.ptr + group.offset
    live = (request >= 0) & (request < tables.rows) & (position >= 0)
    # Constant divisors on a value known not to be negative compile to shifts and multiplications.
    position = tl.maximum(position, 0)
    if group.cp_size > 1:
        # The interleave divides the block size, so whole turns can be counted without regard to blocks.
        turn = position // tables.cp_interleave
        live &= turn % group.cp_size == tables.cp_rank
        position = turn // group.cp_size * tables.cp_interleave + position % tables.cp_interleave
    column = position // group.kernel_block
    live &= column < group.columns
    entry_ptrs = table_ptr + request * group.row_stride + column * tables.column_stride
    if WINDOW > 0:
        near, served = _gather_windowed(tables, group, request, column, live, WINDOW)
        entry = tl.where(served, near, tl.load(entry_ptrs, mask=live & ~served, other=-1))
    else:
        entry = tl.load(entry_ptrs, mask=live, other=-1).to(tl.int64)
    valid = (entry >= 0) & (entry <= _INT32_MAX)
    return tl.where(valid, entry * group.kernel_block + position % group.kernel_block, -1)


@triton.jit
def slot_mappings(
    tables: "tl.tuple",
    groups: "tl.tuple",
    batch: "tl.tuple",
    num_tokens: tl.int32,
    num_slots: tl.int32,
    positions: "tl.tuple",
    out: "tl.tuple",
    out_group_stride: tl.int64,
    BLOCK_T: tl.constexpr,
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
        position = load_index(positions.ptr, indices, positions.stride, indices < num_tokens, -1)
        request = _find_requests(batch, first, BLOCK_T)
        for i in tl.static_range(len(groups)):
            if groups[i].enabled:
                if tl.program_id(1) == i:
                    result = _group_slots(tables, groups[i], request, position, WINDOW)
    if out.ptr.dtype.element_ty == tl.int32:
        result = tl.where(result <= _INT32_MAX, result, -1)
    out_ptr = out.ptr + tl.program_id(1).to(tl.int64) * out_group_stride
    tl.store(out_ptr + indices.to(tl.int64) * out.stride, result, mask=indices < num_slots)
