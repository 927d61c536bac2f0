"""The slot kernel for Ascend, where a load from computed addresses becomes a loop of scalar loads.

So a tile's requests are taken in turn, and each one's entries come from contiguous windows of its row.
"""

import triton
import triton.language as tl

from tilestep._device.indexing import divide, gather_int32, grid_stride_range
from tilestep.kv.kernel_tables import LAYOUT_FIELDS

_INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def _split(
    positions: tl.tensor,
    columns: tl.tensor,
    kernel_block: tl.tensor,
    cp_size: tl.tensor,
    cp_rank: tl.tensor,
    cp_interleave: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Each position's column, which is `columns` for padding, and its place in that block. Both are int32."""
    live = positions >= 0
    positions = tl.maximum(positions, 0)
    if cp_size > 1:
        turns, rest = divide(positions, cp_interleave)
        rounds, owners = divide(turns, cp_size)
        live &= owners == cp_rank
        positions = rounds * cp_interleave + rest
    column, within = divide(positions, kernel_block)
    return tl.where(live, tl.minimum(column, columns), columns).to(tl.int32), within.to(tl.int32)


@triton.jit
def _row_of(starts_ptr: tl.tensor, stride: tl.tensor, token: tl.tensor, num_reqs: tl.tensor) -> tl.tensor:
    """The last batch row that starts at or before `token`, or row 0. Engines pad the list of starts with -1."""
    low, high = token * 0, num_reqs - 1
    while low < high:
        middle = high - (high - low) // 2
        start = tl.load(starts_ptr + middle.to(tl.int64) * stride)
        reached = (start >= 0) & (start <= token)
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low


@triton.jit
def _as_entries(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.int64:
        values = tl.where((values >= 0) & (values <= _INT32_MAX), values, -1).to(tl.int32)
    return values


@triton.jit
def _gather(
    row_ptr: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    wanted: tl.tensor,
    entries: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """`entries`, with the row's own wherever `wanted` is below `columns`. Consecutive positions take one window."""
    if WINDOW == 0:
        found = tl.load(row_ptr + tl.minimum(wanted, columns - 1).to(tl.int64) * stride)
        entries = tl.where(wanted < columns, _as_entries(found), entries)
    else:
        lanes = tl.arange(0, WINDOW)
        first = tl.min(wanted)
        # Enough windows to cover the span, or one for each token. A `while` here fails to compile for strided tables.
        span = tl.max(tl.where(wanted < columns, wanted, -1)) - first
        for _ in range(tl.where(span < 0, 0, tl.minimum(span // WINDOW + 1, wanted.shape[0]))):
            ptrs = row_ptr + first.to(tl.int64) * stride + lanes.to(tl.int64) * stride
            window = _as_entries(tl.load(ptrs, mask=lanes < columns - first, other=-1))
            near = gather_int32(window, tl.minimum(tl.maximum(wanted - first, 0), WINDOW - 1))
            end = tl.minimum(first + WINDOW, columns)
            entries = tl.where((wanted >= first) & (wanted < end), near, entries)
            first = tl.min(tl.where(wanted >= end, wanted, columns))
    return entries


@triton.jit
def _to_slots(entries: tl.tensor, within: tl.tensor, kernel_block: tl.tensor, INT32_SLOTS: tl.constexpr) -> tl.tensor:
    if INT32_SLOTS:
        # In int32 throughout, since int64 arithmetic is scalar here. A slot that is too large wraps below zero.
        slots, most = entries * kernel_block + within, tl.full([], _INT32_MAX, tl.int32) // kernel_block
        slots = tl.where((entries >= 0) & (entries <= most), tl.maximum(slots, -1), -1)
    else:
        slots = tl.where(entries >= 0, entries.to(tl.int64) * kernel_block + within, -1)
    return slots


@triton.jit
def ascend_slot_mappings(
    table_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    out_ptr: tl.tensor,
    jobs: tl.int32,
    groups: tl.int32,
    num_tokens: tl.int32,
    num_slots: tl.int32,
    num_reqs: tl.int32,
    cp_rank: tl.int32,
    cp_interleave: tl.int32,
    table_rows: tl.int32,
    only_columns: tl.int32,
    only_kernel_block: tl.int32,
    only_cp_size: tl.int32,
    only_row_stride: tl.int64,
    starts_stride: tl.int64,
    positions_stride: tl.int64,
    idx_mapping_stride: tl.int64,
    out_group_stride: tl.int64,
    out_stride: tl.int64,
    column_stride: tl.int64,
    BLOCK_T: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Map positions to slots, one tile of one group in each job. With no layout, the `only_` arguments give the group.

    With BLOCK_T = 128, two groups and starts [0, 100, 200], job 0 is tokens 0-127 of group 0. It gathers from request
    0's row for tokens 0-99 and from request 1's for 100-127. Job 1 is the same tile of group 1.
    """
    lanes = tl.arange(0, BLOCK_T)
    first_job, end_job, step = grid_stride_range(jobs)
    for job in range(first_job, end_job, step):
        first, group = job // groups * BLOCK_T, job % groups
        if layout_ptr is None:
            group_ptr, row_stride, columns = table_ptr, only_row_stride, only_columns
            kernel_block, cp_size = only_kernel_block, only_cp_size
        else:
            fields = layout_ptr + group * LAYOUT_FIELDS
            group_ptr, row_stride = table_ptr + tl.load(fields), tl.load(fields + 1)
            columns = (row_stride * tl.load(fields + 5)).to(tl.int32)  # A disabled group has none.
            kernel_block, cp_size = tl.load(fields + 3).to(tl.int32), tl.load(fields + 4).to(tl.int32)
        count = tl.where(columns > 0, tl.minimum(tl.maximum(num_tokens - first, 0), BLOCK_T), 0)
        entries, within = tl.full([BLOCK_T], -1, tl.int32), tl.zeros([BLOCK_T], tl.int32)
        if count > 0:
            ptrs = positions_ptr + first.to(tl.int64) * positions_stride + lanes.to(tl.int64) * positions_stride
            positions = tl.maximum(tl.load(ptrs, mask=lanes < count, other=-1), -1)
            if tl.max(positions) <= _INT32_MAX:
                column, within = _split(positions.to(tl.int32), columns, kernel_block, cp_size, cp_rank, cp_interleave)
            else:
                column, within = _split(positions, columns, kernel_block, cp_size, cp_rank, cp_interleave)
            last_row = _row_of(starts_ptr, starts_stride, first + count - 1, num_reqs)
            for row in range(_row_of(starts_ptr, starts_stride, first, num_reqs), tl.minimum(last_row + 1, num_reqs)):
                wide = tl.cast(row, tl.int64)
                low = tl.minimum(tl.maximum(tl.load(starts_ptr + wide * starts_stride), first) - first, count)
                high = tl.minimum(tl.maximum(tl.load(starts_ptr + (wide + 1) * starts_stride), first) - first, count)
                request = (
                    wide
                    if idx_mapping_ptr is None
                    else tl.load(idx_mapping_ptr + wide * idx_mapping_stride).to(tl.int64)
                )
                if (request >= 0) & (request < table_rows) & (high > low):
                    wanted = tl.where((lanes >= low.to(tl.int32)) & (lanes < high.to(tl.int32)), column, columns)
                    entries = _gather(group_ptr + request * row_stride, column_stride, columns, wanted, entries, WINDOW)
        out_ptrs = out_ptr + group.to(tl.int64) * out_group_stride + first.to(tl.int64) * out_stride
        result = _to_slots(entries, within, kernel_block, out_ptr.dtype.element_ty == tl.int32)
        tl.store(out_ptrs + lanes.to(tl.int64) * out_stride, result, mask=lanes < num_slots - first)
