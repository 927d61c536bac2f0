"""Addresses that come from a table: an expert's weights, and another rank's window."""

import triton
import triton.language as tl

from tilestep.moe import weights

_VARIES = tl.constexpr(weights.VARIES)


@triton.jit
def locate(
    bank_ptr: tl.tensor,
    table_ptr: tl.tensor,
    expert: tl.tensor,
    FIRST: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """An expert's address, row stride and column stride.

    FIRST is the stride between experts or, with a table, where this bank's part of it starts.
    """
    if table_ptr is None:
        ptr = bank_ptr + expert.to(tl.int64) * FIRST
    else:
        entry_ptr = table_ptr + FIRST + expert * 3
        ptr = tl.load(entry_ptr).to(bank_ptr.dtype)
        if ALIGNED:
            ptr = tl.multiple_of(ptr, 16)
    if ROW_STRIDE == _VARIES or COLUMN_STRIDE == _VARIES:
        row_stride, column_stride = tl.load(entry_ptr + 1), tl.load(entry_ptr + 2)
    else:
        row_stride, column_stride = tl.full([], ROW_STRIDE, tl.int64), tl.full([], COLUMN_STRIDE, tl.int64)
    return ptr, row_stride, column_stride


@triton.jit
def peer_offset(ptr: tl.tensor, shifts_ptr: tl.tensor, ranks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Elements from a place in this rank's window to the same place in another's. Shifts count 16 bytes."""
    return tl.load(shifts_ptr + ranks, mask=mask, other=0) * (128 // ptr.dtype.element_ty.primitive_bitwidth)
