"""The update kernel: a program takes one whole sequence on one block of channels, so `out` may be x."""

import triton
import triton.language as tl

from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import history_column, load_state_index, update_bounds
from tilestep.recurrent.conv.gpu.kernel_filter import fetch_bias, fetch_taps, sort_taps
from tilestep.recurrent.conv.gpu.kernel_rows import convolve_rows, load_history, load_rows, store_rows, zero_rows


@triton.jit
def conv_update(
    x: tl.tuple,
    out: tl.tuple,
    conv: tl.tuple,
    batch: tl.tuple,
    max_accepted: tl.int64,
    max_query_len: tl.int32,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
    THREAD_CHANNELS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Advance each sequence by its few tokens, BLOCK_T at a time.

    With 1,024 channels and BLOCK_D = 512, programs 0 and 1 take the two halves of sequence 0, and programs 2 and 3
    those of sequence 1. A packed batch has two more pairs, which write zeros before and after the sequences.
    """
    pdl_wait_then_release(PDL)
    kept: tl.constexpr = conv.width - 1
    blocks = (conv.dim + BLOCK_D - 1) // BLOCK_D
    number = tl.program_id(0) // blocks
    sequence, row, length, valid = update_bounds(
        batch.starts.ptr, batch.starts.stride, number, batch.num_seqs, batch.num_tokens, max_query_len
    )
    line, live, resumes = load_state_index(
        batch.state_indices.ptr, batch.state_indices.stride, batch.has_initial.ptr, batch.has_initial.stride,
        sequence, batch.num_seqs, batch.num_lines, -1, batch.null_block_id, True,
    )  # fmt: skip
    first_channel = tl.program_id(0) % blocks * BLOCK_D
    channels = first_channel + tl.arange(0, BLOCK_D)
    mask = channels < conv.dim
    channels = channels.to(tl.int64)
    x_ptrs = x.ptr + row.to(tl.int64) * x.row_stride + channels * x.channel_stride
    out_ptrs = out.ptr + row.to(tl.int64) * out.row_stride + channels * out.channel_stride
    rows = load_rows(x_ptrs, x.token_stride, mask, length, BLOCK_T)
    taps = fetch_taps(conv, first_channel, BLOCK_D, THREAD_CHANNELS)
    bias = fetch_bias(conv, channels, mask)

    live &= valid
    line_ptrs = conv.pool_ptr + line * conv.line_stride + channels * conv.channel_stride
    first_column = history_column(batch.accepted.ptr, batch.accepted.stride, sequence, batch.num_seqs, max_accepted)
    history = load_history(
        line_ptrs + first_column * conv.column_stride, conv.column_stride, mask & resumes & live, kept
    )
    # Every thread must have read the history before another overwrites it.
    tl.debug_barrier()
    if not live:
        zero_rows(out_ptrs, out.token_stride, mask, length)
        return

    taps, bias = sort_taps(taps, conv.width, THREAD_CHANNELS), bias.to(tl.float32)
    if batch.accepted.ptr is not None:
        # The line keeps concat(history, x) without its first column.
        store_rows(line_ptrs - tl.full([], conv.column_stride, tl.int64), conv.column_stride, history, mask, 1, kept)
    for done in range(0, length, BLOCK_T):
        count = length - done
        if batch.accepted.ptr is not None:
            column = tl.cast(done + conv.width - 2, tl.int64)
            store_rows(line_ptrs + column * conv.column_stride, conv.column_stride, rows, mask, -column, count)
        history = convolve_rows(conv, out_ptrs, out.token_stride, mask, rows, count, history, taps, bias, PTX)
        x_ptrs += tl.cast(BLOCK_T, tl.int64) * x.token_stride
        out_ptrs += tl.cast(BLOCK_T, tl.int64) * out.token_stride
        rows = load_rows(x_ptrs, x.token_stride, mask, count - BLOCK_T, BLOCK_T)
    if batch.accepted.ptr is None:
        store_rows(line_ptrs, conv.column_stride, history, mask, 0, kept)
