"""Steps on rows, where a row is one token's channels. The history is the last WIDTH - 1 rows, kept in registers."""

import triton
import triton.language as tl

from tilestep.recurrent.conv.gpu.kernel_filter import apply_filter


@triton.jit
def load_rows(
    ptrs: tl.tensor, stride: tl.tensor, mask: tl.tensor, count: tl.tensor, NUM_ROWS: tl.constexpr
) -> tl.tuple:
    """Start the loads of `count` rows, so that all are in flight before the first is used. The rest are undefined."""
    rows: tl.tuple = ()
    for i in tl.static_range(NUM_ROWS):
        rows += (tl.load(ptrs, mask=mask & (i < count)),)
        ptrs += stride
    return rows


@triton.jit
def load_history(ptrs: tl.tensor, stride: tl.tensor, mask: tl.tensor, NUM_ROWS: tl.constexpr) -> tl.tuple:
    """NUM_ROWS fp32 rows, which are zeros where `mask` is false."""
    rows: tl.tuple = ()
    for _ in tl.static_range(NUM_ROWS):
        rows += (tl.load(ptrs, mask=mask, other=0.0).to(tl.float32),)
        ptrs += stride
    return rows


@triton.jit
def store_rows(
    ptrs: tl.tensor, stride: tl.tensor, rows: tl.tuple, mask: tl.tensor, first: tl.tensor, count: tl.tensor
) -> None:
    """Store rows `first` to `count`. `ptrs` is where row 0 would go."""
    for i in tl.static_range(len(rows)):
        tl.store(ptrs, rows[i].to(tl.float32), mask=mask & (i >= first) & (i < count))
        ptrs += stride


@triton.jit
def zero_rows(ptrs: tl.tensor, stride: tl.tensor, mask: tl.tensor, count: tl.tensor) -> None:
    for _ in range(count):
        tl.store(ptrs, tl.zeros(ptrs.shape, tl.float32), mask=mask)
        ptrs += stride


@triton.jit
def convolve_rows(
    conv: tl.tuple,
    out_ptrs: tl.tensor,
    out_stride: tl.tensor,
    mask: tl.tensor,
    rows: tl.tuple,
    count: tl.tensor,
    history: tl.tuple,
    taps: tl.tuple,
    bias: tl.tensor,
    PTX: tl.constexpr,
) -> tl.tuple:
    """Store the outputs of `count` rows, and return the history that follows them."""
    for i in tl.static_range(len(rows)):
        # With a mask in place of this branch, a one-token sequence would pay for a whole chunk's arithmetic.
        if i < count:
            window = history + (rows[i].to(tl.float32),)
            tl.store(out_ptrs, apply_filter(conv, window, taps, bias, PTX), mask=mask)
            history = window[1:]
        out_ptrs += out_stride
    return history


@triton.jit
def advance_state(
    conv: tl.tuple,
    line_ptrs: tl.tensor,
    x_ptrs: tl.tensor,
    x_stride: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    has_initial: tl.tensor,
) -> None:
    """Leave the last width - 1 inputs of a whole sequence in its line, once the caller has read its history."""
    kept: tl.constexpr = conv.width - 1
    rows: tl.tuple = ()
    for j in tl.static_range(kept):
        token = (length - kept + j).to(tl.int64)
        new = tl.load(x_ptrs + token * x_stride, mask=mask & (token >= 0)).to(tl.float32)
        old = tl.load(line_ptrs + (token + kept) * conv.column_stride, mask=mask & (token < 0) & has_initial, other=0.0)
        rows += (tl.where(token >= 0, new, old.to(tl.float32)),)
    # Every thread must have read the old columns before another overwrites them.
    tl.debug_barrier()
    store_rows(line_ptrs, conv.column_stride, rows, mask, 0, kept)
