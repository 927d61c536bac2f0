"""The three launches of `shortlist_logits`: round x to int8, score every row in 4 bits, and rescore the best."""

import triton
import triton.language as tl

from tilestep._device.cache import prefetch
from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_release, pdl_wait, pdl_wait_then_release
from tilestep._device.quantize import quantize_last_axis
from tilestep.linear.shortlist.head import CODE_POWER, DEVIATIONS

_CODE_POWER, _DEVIATIONS = tl.constexpr(CODE_POWER), tl.constexpr(DEVIATIONS)
# Each token has three numbers in scratch, on a cache line of their own: the step of its int8 codes, its margin for a
# row whose scale is 1, and the floor, which is the most that some row's logit is sure to reach.
_STEP, _MARGIN, _FLOOR = map(tl.constexpr, range(3))
TOKEN_STRIDE = tl.constexpr(32)
_RUN = tl.constexpr(16)  # Neighbouring rows that one program rescores.


@triton.jit
def _load_token(x: tl.tuple, token: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    ptrs = x.ptr + token * x.row_stride + columns.to(tl.int64) * x.column_stride
    return tl.load(ptrs, columns < HIDDEN, 0.0).to(tl.float32)


@triton.jit
def shortlist_round(
    x: tl.tuple,
    rounded_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Round one token. The next kernel starts at once, and so asks for its first codes while x is still being made."""
    pdl_release(PDL)
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    values = _load_token(x, token, HIDDEN, BLOCK)[None, :]
    codes, step = quantize_last_axis(values, tl.int8)
    tl.store(rounded_ptr + token * HIDDEN + columns, codes, columns < HIDDEN)
    noise = tl.sqrt((tl.sum(values * values, 1) + step * step * (_CODE_POWER * HIDDEN)) * (1.0 / 12.0))
    own_ptr = tokens_ptr + token * TOKEN_STRIDE + tl.arange(0, 1)
    tl.store(own_ptr + _STEP, step)
    tl.store(own_ptr + _MARGIN, noise * _DEVIATIONS)
    tl.store(own_ptr + _FLOOR, float("-inf"))


@triton.jit
def _unpack(codes: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Both codes of each byte, times 16."""
    if PTX:  # Four bytes at a time.
        high = tl.inline_asm_elementwise("and.b32 $0, $1, 0xF0F0F0F0;", "=r,r", [codes], tl.int8, True, 4)
        shift: tl.constexpr = "{ .reg .b32 t; shl.b32 t, $1, 4; and.b32 $0, t, 0xF0F0F0F0; }"
        low = tl.inline_asm_elementwise(shift, "=r,r", [codes], tl.int8, True, 4)
    else:
        high, low = codes & -16, codes << 4
    return high, low


@triton.jit
def shortlist_score(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rounded_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    out: tl.tuple,
    num_tokens: tl.int32,
    ROWS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCHING: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store BLOCK_N rough logits of BLOCK_M tokens, and raise those tokens' floors. BLOCK_K counts bytes."""
    half: tl.constexpr = HIDDEN // 2
    token_blocks = tl.cdiv(num_tokens, BLOCK_M)
    tokens = (tl.program_id(0) % token_blocks * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    outputs = tl.program_id(0) // token_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, live, columns = tl.minimum(outputs, ROWS - 1).to(tl.int64), tokens < num_tokens, tl.arange(0, BLOCK_K)
    if PREFETCHING > 0:  # The first programs would otherwise wait with nothing in flight.
        lines = tl.arange(0, 4)[None, :] * 128
        prefetch(codes_ptr + rows[:, None] * half + lines, (lines < half) & (tl.program_id(0) < PREFETCHING))
    pdl_wait_then_release(PDL)
    scales = tl.load(scales_ptr + rows)[:, None]
    own_ptrs = tokens_ptr + tokens * TOKEN_STRIDE
    step, margin = tl.load(own_ptrs + _STEP, live, 0.0), tl.load(own_ptrs + _MARGIN, live, 0.0)
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.int32)
    for first in range(0, half, BLOCK_K):
        inside = first + columns < half if half % BLOCK_K else columns >= 0
        high, low = _unpack(
            tl.load(codes_ptr + rows[:, None] * half + (first + columns)[None, :], inside[None, :], 0), PTX
        )
        x_ptrs, mask = (
            rounded_ptr + tokens[None, :] * HIDDEN + (first + columns)[:, None],
            live[None, :] & inside[:, None],
        )
        acc = tl.dot(high, tl.load(x_ptrs, mask, 0), acc, out_dtype=tl.int32)
        acc = tl.dot(low, tl.load(x_ptrs + half, mask, 0), acc, out_dtype=tl.int32)
    rough = acc.to(tl.float32) * scales * (step * (1.0 / 16.0))[None, :]
    out_ptrs = out.ptr + tokens[None, :] * out.row_stride + rows[:, None] * out.column_stride
    tl.store(out_ptrs, narrow(rough, out.ptr.dtype.element_ty), live[None, :] & (outputs < ROWS)[:, None])
    tl.atomic_max(own_ptrs + _FLOOR, tl.max(rough - scales * margin[None, :], 0), live, sem="relaxed")


@triton.jit
def shortlist_rescore(
    x: tl.tuple,
    weight: tl.tuple,
    scales_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    out: tl.tuple,
    ROWS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ROUNDING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute again, exactly, those of BLOCK_ROWS logits of one token that could lie above its floor.

    Common tokens have low numbers. So a token's programs take runs of 16 rows in turn, and few get more than one row.
    """
    programs: tl.constexpr = (ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS
    token, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    lanes = tl.arange(0, BLOCK_ROWS)
    rows = (lanes // _RUN * programs + program) * _RUN + lanes % _RUN
    pdl_wait_then_release(PDL)
    out_ptr, own_ptr = out.ptr + token * out.row_stride, tokens_ptr + token * TOKEN_STRIDE
    rough = tl.load(out_ptr + rows.to(tl.int64) * out.column_stride, rows < ROWS, 0.0).to(tl.float32)
    margins = tl.load(scales_ptr + rows, rows < ROWS, 0.0) * tl.load(own_ptr + _MARGIN)
    listed = (rows < ROWS) & (rough + tl.abs(rough) * ROUNDING + margins > tl.load(own_ptr + _FLOOR))
    row = tl.min(tl.where(listed, rows, ROWS))
    while row < ROWS:
        exact = tl.sum(_load_token(weight, row.to(tl.int64), HIDDEN, BLOCK) * _load_token(x, token, HIDDEN, BLOCK))
        tl.store(out_ptr + row.to(tl.int64) * out.column_stride, narrow(exact, out.ptr.dtype.element_ty))
        row = tl.min(tl.where(listed & (rows > row), rows, ROWS))
