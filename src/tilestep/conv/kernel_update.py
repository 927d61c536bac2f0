"""The update kernel: a program takes one whole sequence on one block of channels, so `out` may be x."""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import take_turn
from tilestep.conv.kernel_filter import fetch_bias, fetch_taps, sort_taps
from tilestep.conv.kernel_rows import convolve_rows, load_history, load_rows, store_rows, zero_rows
from tilestep.conv.kernel_sequences import history_column, read_line, update_bounds


@triton.jit
def conv_update(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    resumes_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.int32,
    sequences: tl.int32,
    longest: tl.int32,
    max_accepted: tl.int64,
    pool_lines: tl.int64,
    null_id: tl.int32,
    x_row_stride: tl.int64,
    x_channel_stride: tl.int64,
    x_token_stride: tl.int64,
    out_row_stride: tl.int64,
    out_channel_stride: tl.int64,
    out_token_stride: tl.int64,
    starts_stride: tl.int64,
    lines_stride: tl.int64,
    resumes_stride: tl.int64,
    accepted_stride: tl.int64,
    LINE_STRIDE: tl.constexpr,
    STATE_CHANNEL_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    blocks = (DIM + BLOCK_DIM - 1) // BLOCK_DIM
    number = tl.program_id(0) // blocks
    sequence, row, length, valid = update_bounds(starts_ptr, starts_stride, number, sequences, tokens, longest)
    line, live, resumes = read_line(
        lines_ptr, lines_stride, resumes_ptr, resumes_stride, sequence, sequences, pool_lines, -1, null_id, True
    )
    first_channel = tl.program_id(0) % blocks * BLOCK_DIM
    channels = first_channel + tl.arange(0, BLOCK_DIM)
    mask = channels < DIM
    channels = channels.to(tl.int64)
    x_ptrs = x_ptr + row.to(tl.int64) * x_row_stride + channels * x_channel_stride
    out_ptrs = out_ptr + row.to(tl.int64) * out_row_stride + channels * out_channel_stride
    rows = load_rows(x_ptrs, x_token_stride, mask, length, CHUNK)
    taps = fetch_taps(weight_ptr, first_channel, WEIGHT_STRIDE, TAP_STRIDE, DIM, WIDTH, BLOCK_DIM, LANES)
    bias = fetch_bias(bias_ptr, channels, mask, BIAS_STRIDE)

    live &= valid
    line_ptrs = state_ptr + line * LINE_STRIDE + channels * STATE_CHANNEL_STRIDE
    oldest = history_column(accepted_ptr, accepted_stride, sequence, sequences, max_accepted)
    history = load_history(line_ptrs + oldest * COLUMN_STRIDE, COLUMN_STRIDE, mask & resumes & live, WIDTH - 1)
    # The thread that writes an element need not be the one that read it.
    tl.debug_barrier()
    if not live:
        zero_rows(out_ptrs, out_token_stride, mask, length)
        return

    taps, bias = sort_taps(taps, WIDTH, LANES), bias.to(tl.float32)
    if accepted_ptr is not None:
        # The line keeps concat(history, x) without its first column.
        store_rows(
            line_ptrs - tl.full([], COLUMN_STRIDE, tl.int64), COLUMN_STRIDE, history, mask, 1, WIDTH - 1, WIDTH - 1
        )
    for done in range(0, length, CHUNK):
        count = length - done
        if accepted_ptr is not None:
            column = tl.cast(done + WIDTH - 2, tl.int64)
            store_rows(line_ptrs + column * COLUMN_STRIDE, COLUMN_STRIDE, rows, mask, -column, count, CHUNK)
        history = convolve_rows(
            out_ptrs, out_token_stride, mask, rows, count, history, taps, bias, CHUNK, WIDTH, SILU, PTX
        )
        x_ptrs += tl.cast(CHUNK, tl.int64) * x_token_stride
        out_ptrs += tl.cast(CHUNK, tl.int64) * out_token_stride
        rows = load_rows(x_ptrs, x_token_stride, mask, count - CHUNK, CHUNK)
    if accepted_ptr is None:
        store_rows(line_ptrs, COLUMN_STRIDE, history, mask, 0, WIDTH - 1, WIDTH - 1)
