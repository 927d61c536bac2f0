"""The update kernel: a program takes one whole sequence on one block of channels, so `out` may be x."""

import triton
import triton.language as tl

from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import history_column, load_state_index, update_bounds
from tilestep.recurrent.conv.gpu.kernel_filter import fetch_bias, fetch_taps, sort_taps
from tilestep.recurrent.conv.gpu.kernel_rows import convolve_rows, load_history, load_rows, store_rows, zero_rows


@triton.jit
def conv_update(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    state_indices_ptr: tl.tensor,
    has_initial_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    max_query_len: tl.int32,
    max_accepted: tl.int64,
    num_lines: tl.int64,
    null_block_id: tl.int32,
    x_row_stride: tl.int64,
    x_channel_stride: tl.int64,
    x_token_stride: tl.int64,
    out_row_stride: tl.int64,
    out_channel_stride: tl.int64,
    out_token_stride: tl.int64,
    starts_stride: tl.int64,
    state_indices_stride: tl.int64,
    has_initial_stride: tl.int64,
    accepted_stride: tl.int64,
    LINE_STRIDE: tl.constexpr,
    STATE_CHANNEL_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    WEIGHT_CHANNEL_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
    THREAD_CHANNELS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Advance each sequence by its few tokens, BLOCK_T at a time.

    With DIM = 1024 and BLOCK_D = 512, programs 0 and 1 take the two halves of sequence 0, and programs 2 and 3 those of
    sequence 1. A packed batch has two more pairs, which write zeros before and after the sequences.
    """
    pdl_wait_then_release(PDL)
    blocks = (DIM + BLOCK_D - 1) // BLOCK_D
    number = tl.program_id(0) // blocks
    sequence, row, length, valid = update_bounds(starts_ptr, starts_stride, number, num_seqs, num_tokens, max_query_len)
    line, live, has_initial = load_state_index(
        state_indices_ptr, state_indices_stride, has_initial_ptr, has_initial_stride, sequence, num_seqs, num_lines, -1,
        null_block_id, True,
    )  # fmt: skip
    first_channel = tl.program_id(0) % blocks * BLOCK_D
    channels = first_channel + tl.arange(0, BLOCK_D)
    mask = channels < DIM
    channels = channels.to(tl.int64)
    x_ptrs = x_ptr + row.to(tl.int64) * x_row_stride + channels * x_channel_stride
    out_ptrs = out_ptr + row.to(tl.int64) * out_row_stride + channels * out_channel_stride
    rows = load_rows(x_ptrs, x_token_stride, mask, length, BLOCK_T)
    taps = fetch_taps(
        weight_ptr, first_channel, WEIGHT_CHANNEL_STRIDE, TAP_STRIDE, DIM, WIDTH, BLOCK_D, THREAD_CHANNELS
    )
    bias = fetch_bias(bias_ptr, channels, mask, BIAS_STRIDE)

    live &= valid
    line_ptrs = state_ptr + line * LINE_STRIDE + channels * STATE_CHANNEL_STRIDE
    first_column = history_column(accepted_ptr, accepted_stride, sequence, num_seqs, max_accepted)
    history = load_history(
        line_ptrs + first_column * COLUMN_STRIDE, COLUMN_STRIDE, mask & has_initial & live, WIDTH - 1
    )
    # Every thread must have read the history before another overwrites it.
    tl.debug_barrier()
    if not live:
        zero_rows(out_ptrs, out_token_stride, mask, length)
        return

    taps, bias = sort_taps(taps, WIDTH, THREAD_CHANNELS), bias.to(tl.float32)
    if accepted_ptr is not None:
        # The line keeps concat(history, x) without its first column.
        store_rows(
            line_ptrs - tl.full([], COLUMN_STRIDE, tl.int64), COLUMN_STRIDE, history, mask, 1, WIDTH - 1, WIDTH - 1
        )
    for done in range(0, length, BLOCK_T):
        count = length - done
        if accepted_ptr is not None:
            column = tl.cast(done + WIDTH - 2, tl.int64)
            store_rows(line_ptrs + column * COLUMN_STRIDE, COLUMN_STRIDE, rows, mask, -column, count, BLOCK_T)
        history = convolve_rows(
            out_ptrs, out_token_stride, mask, rows, count, history, taps, bias, BLOCK_T, WIDTH, SILU, PTX
        )
        x_ptrs += tl.cast(BLOCK_T, tl.int64) * x_token_stride
        out_ptrs += tl.cast(BLOCK_T, tl.int64) * out_token_stride
        rows = load_rows(x_ptrs, x_token_stride, mask, count - BLOCK_T, BLOCK_T)
    if accepted_ptr is None:
        store_rows(line_ptrs, COLUMN_STRIDE, history, mask, 0, WIDTH - 1, WIDTH - 1)
