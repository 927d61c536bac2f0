"""Kernels that write and gather block tables, on GPUs and on Ascend."""

import triton
import triton.language as tl

from tilestep._device.indexing import divide, gather_int32, grid_stride_range, load_index
from tilestep.kv import staging

_UNSET = tl.constexpr(staging.UNSET)
# A layout row is a group's offset, columns, split ratio, kernel block size, CP size, and whether it maps slots.
LAYOUT_FIELDS = tl.constexpr(6)


@triton.jit
def _group_layout(layout_ptr: tl.tensor, group: tl.tensor) -> tuple[tl.tensor, ...]:
    row_ptr = layout_ptr + group * LAYOUT_FIELDS
    return tl.load(row_ptr), tl.load(row_ptr + 1).to(tl.int32), tl.load(row_ptr + 2).to(tl.int32)


@triton.jit
def write_tables(
    table_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    message_ptr: tl.tensor,
    jobs: tl.int32,
    num_records: tl.int32,
    GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write staged block ids into the tables. A job applies one record of a `StagedWrites` message to one group.

    With two groups, job 3 is record 1 for group 1. If that group splits a block in two, and the record brings ids
    [5, 9] from column 3, the job writes [10, 11, 18, 19] from entry 6 of the request's row.
    """
    header_size = 3 + 2 * GROUPS
    groups, lanes = tl.arange(0, GROUPS_BLOCK), tl.arange(0, BLOCK)
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        header_ptr, group = message_ptr + job // GROUPS * header_size, job % GROUPS
        request, clears, source = tl.load(header_ptr), tl.load(header_ptr + 1), tl.load(header_ptr + 2)
        starts = tl.load(header_ptr + 3 + groups, mask=groups < GROUPS, other=0)
        counts = tl.load(header_ptr + 3 + GROUPS + groups, mask=groups < GROUPS, other=0) - starts
        ids_ptr = message_ptr + num_records * header_size + source + tl.sum(tl.where(groups < group, counts, 0))
        offset, columns, ratio = _group_layout(layout_ptr, group)
        start = tl.sum(tl.where(groups == group, starts, 0)) * ratio
        blocks = tl.sum(tl.where(groups == group, counts, 0))
        row_ptr = table_ptr + offset + request.to(tl.int64) * columns + start
        num_entries = tl.where(request < 0, 0, tl.where(clears != 0, columns - start, blocks * ratio))
        for done in range(0, num_entries, BLOCK):
            window = tl.load(ids_ptr + done // ratio + lanes, mask=lanes < blocks - done // ratio, other=0)
            places, parts = divide(done % ratio + lanes, ratio)
            ids = tl.where(lanes < blocks * ratio - done, gather_int32(window, places) * ratio + parts, _UNSET)
            tl.store(row_ptr + done + lanes, ids, mask=lanes < num_entries - done)


@triton.jit
def gather_tables(
    table_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    out_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    idx_mapping_stride: tl.int64,
    jobs: tl.int32,
    groups: tl.int32,
    jobs_per_row: tl.int32,
    num_reqs: tl.int32,
    table_rows: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Copy each batch row's table row, for every group, with zeros for padding and for entries that are unset.

    With 4,096 columns, BLOCK = 1024 and two jobs a row, one job copies blocks 0 and 2 and the other blocks 1 and 3.
    """
    lanes = tl.arange(0, BLOCK)
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        row = job // jobs_per_row // groups
        request = load_index(idx_mapping_ptr, row, idx_mapping_stride, row < num_reqs, -1)
        offset, columns, _ = _group_layout(layout_ptr, job // jobs_per_row % groups)
        filled = tl.where((request >= 0) & (request < table_rows), columns, 0)
        for first in range(job % jobs_per_row * BLOCK, columns, jobs_per_row * BLOCK):
            entries = tl.load(
                table_ptr + offset + request * columns + first + lanes, mask=lanes < filled - first, other=0
            )
            out_ptrs = out_ptr + offset + row.to(tl.int64) * columns + first + lanes
            tl.store(out_ptrs, tl.where(entries == _UNSET, 0, entries), mask=lanes < columns - first)
