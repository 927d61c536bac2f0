"""The conv kernels for Ascend. Only one job reads or writes a state line, so jobs never race."""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import jobs_of
from tilestep.conv.kernel_ascend_tiles import (
    convolve_tile,
    convolve_tokens,
    keep_tokens,
    load_filter,
    load_history,
    store_vector,
    tile_at,
)
from tilestep.conv.kernel_sequences import boundary, history_column, read_line, segment_bounds, update_bounds


@triton.jit
def _find_segment(
    starts_ptr: tl.tensor,
    stride: tl.tensor,
    chunk: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """`find_segment` by bisection: a wide probe would be a loop of scalar loads here."""
    low, high = chunk * 0, sequences + 1
    while low < high:
        middle = high - (high - low) // 2
        start, _ = boundary(starts_ptr, stride, middle, sequences, tokens)
        reached = start // CHUNK + middle <= chunk
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low


@triton.jit
def ascend_conv_prefill(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    resumes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    jobs: tl.int32,
    tokens: tl.int32,
    sequences: tl.int32,
    pool_lines: tl.int64,
    pad_id: tl.int32,
    null_id: tl.int32,
    x_channel_stride: tl.int64,
    x_token_stride: tl.int64,
    out_channel_stride: tl.int64,
    out_token_stride: tl.int64,
    starts_stride: tl.int64,
    lines_stride: tl.int64,
    resumes_stride: tl.int64,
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
    TAP_ROWS: tl.constexpr,
) -> None:
    """A job is one chunk of one sequence on one block of channels.

    A live sequence's chunks start at its first output that needs no history. Its first job does those before.
    """
    blocks = (DIM + BLOCK_DIM - 1) // BLOCK_DIM
    first_job, end, step = jobs_of(jobs)
    for job in range(first_job, end, step):
        chunk = job // blocks
        segment = _find_segment(starts_ptr, starts_stride, chunk, sequences, tokens, CHUNK)
        start, length, valid = segment_bounds(starts_ptr, starts_stride, segment, sequences, tokens)
        line, live, resumes = read_line(
            lines_ptr, lines_stride, resumes_ptr, resumes_stride, segment - 1, sequences, pool_lines, pad_id, null_id,
            False,
        )  # fmt: skip
        first = (chunk - start // CHUNK - segment) * CHUNK
        channel, channels = tl.cast(job % blocks * BLOCK_DIM, tl.int64), DIM - job % blocks * BLOCK_DIM
        x = x_ptr + start.to(tl.int64) * x_token_stride + channel * x_channel_stride
        out = out_ptr + start.to(tl.int64) * out_token_stride + channel * out_channel_stride
        if live & valid & (first < length):
            taps, bias = load_filter(
                weight_ptr,
                bias_ptr,
                channel,
                channels,
                WEIGHT_STRIDE,
                TAP_STRIDE,
                BIAS_STRIDE,
                WIDTH,
                TAP_ROWS,
                BLOCK_DIM,
            )
            y = convolve_tile(
                x, x_token_stride, x_channel_stride, channels, first, length, taps, bias, WIDTH, SILU, CHUNK
            )
            ptrs, mask = tile_at(
                out, out_token_stride, out_channel_stride, first + WIDTH - 1, length, channels, CHUNK, BLOCK_DIM
            )
            tl.store(ptrs, y, mask=mask)
            if WIDTH > 1 and first == 0:
                line_ptr = (
                    None if state_ptr is None else state_ptr + line * LINE_STRIDE + channel * STATE_CHANNEL_STRIDE
                )
                history = load_history(
                    line_ptr, resumes, channels, COLUMN_STRIDE, STATE_CHANNEL_STRIDE, WIDTH, TAP_ROWS, BLOCK_DIM
                )
                if state_ptr is not None:
                    keep_tokens(
                        x, x_token_stride, x_channel_stride, channels, history, length - WIDTH + 1, length, line_ptr,
                        COLUMN_STRIDE, STATE_CHANNEL_STRIDE, WIDTH,
                    )  # fmt: skip
                convolve_tokens(
                    x, x_token_stride, x_channel_stride, channels, history, tl.minimum(length, WIDTH - 1), taps, bias,
                    out, out_token_stride, out_channel_stride, WIDTH, SILU,
                )  # fmt: skip
        else:
            ptrs, mask = tile_at(out, out_token_stride, out_channel_stride, first, length, channels, CHUNK, BLOCK_DIM)
            tl.store(ptrs, tl.zeros([CHUNK, BLOCK_DIM], tl.float32), mask=mask)


@triton.jit
def ascend_conv_update(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    resumes_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    jobs: tl.int32,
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
    TAP_ROWS: tl.constexpr,
) -> None:
    """A job is one whole sequence on one block of channels. Its state is stored first, since `out` may be x."""
    blocks = (DIM + BLOCK_DIM - 1) // BLOCK_DIM
    first_job, end, step = jobs_of(jobs)
    for job in range(first_job, end, step):
        number = job // blocks
        sequence, row, length, valid = update_bounds(starts_ptr, starts_stride, number, sequences, tokens, longest)
        line, live, resumes = read_line(
            lines_ptr, lines_stride, resumes_ptr, resumes_stride, sequence, sequences, pool_lines, -1, null_id, True
        )
        channel, channels = tl.cast(job % blocks * BLOCK_DIM, tl.int64), DIM - job % blocks * BLOCK_DIM
        x = x_ptr + row.to(tl.int64) * x_row_stride + channel * x_channel_stride
        out = out_ptr + row.to(tl.int64) * out_row_stride + channel * out_channel_stride
        if live & valid:
            taps, bias = load_filter(
                weight_ptr,
                bias_ptr,
                channel,
                channels,
                WEIGHT_STRIDE,
                TAP_STRIDE,
                BIAS_STRIDE,
                WIDTH,
                TAP_ROWS,
                BLOCK_DIM,
            )
            line_ptr = state_ptr + line * LINE_STRIDE + channel * STATE_CHANNEL_STRIDE
            oldest = history_column(accepted_ptr, accepted_stride, sequence, sequences, max_accepted)
            history = load_history(
                line_ptr + oldest * COLUMN_STRIDE,
                resumes,
                channels,
                COLUMN_STRIDE,
                STATE_CHANNEL_STRIDE,
                WIDTH,
                TAP_ROWS,
                BLOCK_DIM,
            )
            # With speculation the line keeps concat(history, x) without its first column.
            kept = (length if accepted_ptr is None else 1) - WIDTH + 1
            keep_tokens(
                x, x_token_stride, x_channel_stride, channels, history, kept, length, line_ptr,
                COLUMN_STRIDE, STATE_CHANNEL_STRIDE, WIDTH,
            )  # fmt: skip
            convolve_tokens(
                x, x_token_stride, x_channel_stride, channels, history, length, taps, bias,
                out, out_token_stride, out_channel_stride, WIDTH, SILU,
            )  # fmt: skip
        else:
            for token in range(length):
                row_ptr = out + tl.cast(token, tl.int64) * out_token_stride
                store_vector(row_ptr, out_channel_stride, channels, tl.zeros([BLOCK_DIM], tl.float32))
