"""Hints to the L2 cache: fetching data ahead of its use, and dropping scratch so that it is never written back."""

import triton
import triton.language as tl

_LINE_BYTES = tl.constexpr(128)


@triton.jit
def discard_rows(
    row_ptrs: tl.tensor, live: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Leave BLOCK columns of each row, from `first`, undefined. This program must be their only reader.

    A cache line that reaches outside them is spared.
    """
    line: tl.constexpr = _LINE_BYTES * 8 // row_ptrs.dtype.element_ty.primitive_bitwidth
    if line <= BLOCK:
        columns = first + tl.arange(0, BLOCK // line)[None, :] * line
        addresses = (row_ptrs[:, None] + columns).to(tl.int64)
        whole = live[:, None] & (columns + line <= COLUMNS) & (addresses % _LINE_BYTES == 0)
        # Every thread must have read its part of a line before another drops the line.
        tl.debug_barrier()
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p discard.global.L2 [$1], 128; mov.b32 $0, 0; }",
            "=r,l,r",
            [addresses, whole.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch(ptrs: tl.tensor, mask: tl.tensor) -> None:
    """Start bringing the lines of these addresses into L2. That reads nothing, so it may come before a PDL wait."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [ptrs.to(tl.int64), mask.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
