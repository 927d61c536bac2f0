"""Hints to the L2 cache: fetching data ahead of its use, and dropping scratch so that it is never written back."""

import triton
import triton.language as tl

from tilestep._runtime.triton_compat import is_interpreting

_LINE_BYTES = tl.constexpr(128)
_INTERPRETING = tl.constexpr(is_interpreting())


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


@triton.jit
def prefetch_bytes(address: tl.tensor, count: tl.tensor, MOST: tl.constexpr, BULK: tl.constexpr) -> None:
    """Start bringing `count` bytes into L2, if that is above 0. Both it and the int64 `address` are multiples of 16."""
    if _INTERPRETING:
        pass
    elif BULK:  # One thread hands the whole range to the copy engine.
        tl.inline_asm_elementwise(
            """{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; setp.gt.and.s32 p, $2, 0, p;
            @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }""",
            "=r,l,r", [address, count], tl.int32, False, 1,
        )  # fmt: skip
    else:
        offsets = tl.arange(0, triton.next_power_of_2((MOST + _LINE_BYTES - 1) // _LINE_BYTES)) * _LINE_BYTES
        prefetch(address + offsets, offsets < count)


@triton.jit
def prefetch_share(shares: "tl.tuple", program: tl.tensor) -> None:
    """Ask for a program's share of a range. With START = 0, END = 1,040 and SHARE = 512, program 2 has 16 bytes."""
    if shares.SHARE > 0:
        first = shares.START + tl.minimum(program, (shares.END - shares.START) // shares.SHARE + 1) * shares.SHARE
        count = tl.minimum(shares.END - first, shares.SHARE)
        prefetch_bytes(shares.ptr.to(tl.int64) + first, count, shares.SHARE, shares.BULK)
