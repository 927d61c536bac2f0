"""Addresses that come from a table: an expert's weights, and another rank's window."""

import triton
import triton.language as tl

from tilestep._runtime.launch import VARIES

_VARIES = tl.constexpr(VARIES)


@triton.jit
def locate(
    ptr: tl.tensor,
    table_ptr: tl.tensor,
    expert: tl.tensor,
    EXPERT_STRIDE: tl.constexpr,
    TABLE_OFFSET: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The address, row stride and column stride of one expert's tensor.

    Stacked experts lie EXPERT_STRIDE apart. Separate ones have three entries each in the table, from TABLE_OFFSET: an
    address and the two strides. A stride that all experts share is compiled in, and any other is VARIES.
    """
    if table_ptr is None:
        expert_ptr = ptr + expert.to(tl.int64) * EXPERT_STRIDE
    else:
        entry_ptr = table_ptr + TABLE_OFFSET + expert * 3
        expert_ptr = tl.load(entry_ptr).to(ptr.dtype)
        if ALIGNED:
            expert_ptr = tl.multiple_of(expert_ptr, 16)
    if ROW_STRIDE == _VARIES or COLUMN_STRIDE == _VARIES:
        row_stride, column_stride = tl.load(entry_ptr + 1), tl.load(entry_ptr + 2)
    else:
        row_stride, column_stride = tl.full([], ROW_STRIDE, tl.int64), tl.full([], COLUMN_STRIDE, tl.int64)
    return expert_ptr, row_stride, column_stride


@triton.jit
def locate_part(part: "tl.tuple", table_ptr: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, ...]:
    """Call `locate` with a `PartArgs`. Triton for Ascend has no tuples, so its kernels call `locate` themselves.

    If the part `has_shared`, a negative expert is the shared one.
    """
    ptr, row_stride, column_stride = locate(
        part.ptr, table_ptr, expert, part.expert_stride, part.table_offset, part.row_stride, part.column_stride,
        part.aligned,
    )  # fmt: skip
    if part.has_shared:
        ptr = tl.where(expert < 0, part.shared_ptr, ptr)
    return ptr, row_stride, column_stride


@triton.jit
def peer_offset(ptr: tl.tensor, shifts_ptr: tl.tensor, ranks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The elements from a place in this rank's window to the same place in another's. A shift counts 16 bytes."""
    return tl.load(shifts_ptr + ranks, mask=mask, other=0) * (128 // ptr.dtype.element_ty.primitive_bitwidth)
