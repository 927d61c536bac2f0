"""Finding an expert's weights, and asking for them early."""

import triton
import triton.language as tl

from tilestep.moe import weights

_VARIES = tl.constexpr(weights.VARIES)
_PIECE = tl.constexpr(16384)


@triton.jit
def locate(bank_ptr: tl.tensor, table_ptr: tl.tensor, expert: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """An expert's address, row stride and column stride.

    LAYOUT is (expert stride, row stride, column stride, aligned). With a table, its first entry is instead where this
    bank's part of the table starts.
    """
    if table_ptr is None:
        ptr = bank_ptr + expert.to(tl.int64) * LAYOUT[0]
    else:
        entry_ptr = table_ptr + LAYOUT[0] + expert * 3
        ptr = tl.load(entry_ptr).to(bank_ptr.dtype)
        if LAYOUT[3]:
            ptr = tl.multiple_of(ptr, 16)
    if LAYOUT[1] == _VARIES or LAYOUT[2] == _VARIES:
        row_stride, column_stride = tl.load(entry_ptr + 1), tl.load(entry_ptr + 2)
    else:
        row_stride, column_stride = tl.full([], LAYOUT[1], tl.int64), tl.full([], LAYOUT[2], tl.int64)
    return ptr, row_stride, column_stride


@triton.jit
def prefetch(ptr: tl.tensor, size: tl.tensor) -> None:
    """Start `size` bytes on their way to the L2 cache. The address and the size are multiples of 16."""
    for done in range(0, size, _PIECE):
        tl.inline_asm_elementwise(
            "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
            " @first cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [ptr.to(tl.int64) + done, tl.minimum(size - done, _PIECE).to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
