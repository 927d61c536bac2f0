"""Kernels that write and gather block tables. A layout row gives a group's offset, columns and split ratio."""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import load_index
from tilestep.kv import staging

_UNSET = tl.constexpr(staging.UNSET)


@triton.jit
def _group_layout(layout_ptr: tl.tensor) -> tl.tuple:
    row_ptr = layout_ptr + tl.program_id(1) * 3
    return tl.load(row_ptr), tl.load(row_ptr + 1).to(tl.int32), tl.load(row_ptr + 2).to(tl.int32)


@triton.jit
def write_tables(
    table_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    message_ptr: tl.tensor,
    GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply one record of a `Records` message to one group."""
    header_size = 3 + 2 * GROUPS
    header_ptr = message_ptr + tl.program_id(0) * header_size
    request, clears, source = tl.load(header_ptr), tl.load(header_ptr + 1), tl.load(header_ptr + 2)
    group, groups = tl.program_id(1), tl.arange(0, GROUPS_BLOCK)
    starts = tl.load(header_ptr + 3 + groups, mask=groups < GROUPS, other=0)
    counts = tl.load(header_ptr + 3 + GROUPS + groups, mask=groups < GROUPS, other=0) - starts
    if request < 0:
        return
    ids_ptr = message_ptr + tl.num_programs(0) * header_size + source + tl.sum(tl.where(groups < group, counts, 0))
    offset, columns, ratio = _group_layout(layout_ptr)
    start = tl.sum(tl.where(groups == group, starts, 0)) * ratio
    count = tl.sum(tl.where(groups == group, counts, 0)) * ratio
    row_ptr = table_ptr + offset + request.to(tl.int64) * columns + start
    total = tl.where(clears != 0, columns - start, count)
    for done in range(0, total, BLOCK):
        steps = done + tl.arange(0, BLOCK)
        ids = tl.load(ids_ptr + steps // ratio, mask=steps < count, other=0) * ratio + steps % ratio
        tl.store(row_ptr + steps, tl.where(steps < count, ids, _UNSET), mask=steps < total)


@triton.jit
def gather_tables(
    table_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    out_ptr: tl.tensor,
    mapping_ptr: tl.tensor,
    mapping_stride: tl.int64,
    requests: tl.int32,
    table_rows: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Fill one batch row of one group. Programs along the third axis share the row."""
    row = tl.program_id(0)
    request = load_index(mapping_ptr, row, mapping_stride, row < requests, -1)
    offset, columns, _ = _group_layout(layout_ptr)
    real = (request >= 0) & (request < table_rows)
    for first in range(tl.program_id(2) * BLOCK, columns, tl.num_programs(2) * BLOCK):
        steps = first + tl.arange(0, BLOCK)
        entries = tl.load(table_ptr + offset + request * columns + steps, mask=real & (steps < columns), other=0)
        out_ptrs = out_ptr + offset + row.to(tl.int64) * columns + steps
        tl.store(out_ptrs, tl.where(entries == _UNSET, 0, entries), mask=steps < columns)
