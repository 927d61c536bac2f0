"""The conv kernels for Ascend. Only one job reads or writes a state line, so jobs never race."""

import triton
import triton.language as tl

from tilestep._device.indexing import grid_stride_range
from tilestep.recurrent.common.kernel_batch import (
    history_column,
    load_state_index,
    segment_bounds,
    segment_start,
    update_bounds,
)
from tilestep.recurrent.conv.ascend.kernel_tiles import (
    convolve_tile,
    convolve_tokens,
    keep_tokens,
    load_filter,
    load_history,
    store_vector,
    tile_at,
)


@triton.jit
def _find_segment(
    starts_ptr: tl.tensor,
    stride: tl.tensor,
    chunk: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    BLOCK_T: tl.constexpr,
) -> tl.tensor:
    """`find_segment` by bisection. On Ascend its wide probe would become a loop of scalar loads."""
    low, high = chunk * 0, num_seqs + 1
    while low < high:
        middle = high - (high - low) // 2
        start, _ = segment_start(starts_ptr, stride, middle, num_seqs, num_tokens)
        reached = start // BLOCK_T + middle <= chunk
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low


@triton.jit
def ascend_conv_prefill(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    state_indices_ptr: tl.tensor,
    has_initial_ptr: tl.tensor,
    out_ptr: tl.tensor,
    jobs: tl.int32,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    num_lines: tl.int64,
    pad_slot_id: tl.int32,
    null_block_id: tl.int32,
    x_channel_stride: tl.int64,
    x_token_stride: tl.int64,
    out_channel_stride: tl.int64,
    out_token_stride: tl.int64,
    starts_stride: tl.int64,
    state_indices_stride: tl.int64,
    has_initial_stride: tl.int64,
    LINE_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Convolve packed sequences. A job is one chunk of one sequence on one block of channels.

    With WIDTH = 4, BLOCK_T = 32 and 40 tokens, the first job writes outputs 3-34 and the second writes 35-39, each as
    one tile. Outputs 0-2 need the history, so the first job also writes those, one at a time, and stores the new state.
    """
    blocks = (DIM + BLOCK_D - 1) // BLOCK_D
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        chunk = job // blocks
        segment = _find_segment(starts_ptr, starts_stride, chunk, num_seqs, num_tokens, BLOCK_T)
        start, length, valid = segment_bounds(starts_ptr, starts_stride, segment, num_seqs, num_tokens)
        line, live, has_initial = load_state_index(
            state_indices_ptr, state_indices_stride, has_initial_ptr, has_initial_stride, segment - 1, num_seqs,
            num_lines, pad_slot_id, null_block_id, False,
        )  # fmt: skip
        first = (chunk - start // BLOCK_T - segment) * BLOCK_T
        channel, channels = tl.cast(job % blocks * BLOCK_D, tl.int64), DIM - job % blocks * BLOCK_D
        x = x_ptr + start.to(tl.int64) * x_token_stride + channel * x_channel_stride
        out = out_ptr + start.to(tl.int64) * out_token_stride + channel * out_channel_stride
        if live & valid & (first < length):
            taps, bias = load_filter(
                weight_ptr, bias_ptr, channel, channels, WEIGHT_STRIDE, TAP_STRIDE, BIAS_STRIDE, WIDTH, BLOCK_W, BLOCK_D
            )
            y = convolve_tile(
                x, x_token_stride, x_channel_stride, channels, first, length, taps, bias, WIDTH, SILU, BLOCK_T
            )
            ptrs, mask = tile_at(
                out, out_token_stride, out_channel_stride, first + WIDTH - 1, length, channels, BLOCK_T, BLOCK_D
            )
            tl.store(ptrs, y, mask=mask)
            if WIDTH > 1 and first == 0:
                line_ptr = None if pool_ptr is None else pool_ptr + line * LINE_STRIDE + channel * CHANNEL_STRIDE
                history = load_history(
                    line_ptr, has_initial, channels, COLUMN_STRIDE, CHANNEL_STRIDE, WIDTH, BLOCK_W, BLOCK_D
                )
                if pool_ptr is not None:
                    keep_tokens(
                        x, x_token_stride, x_channel_stride, channels, history, length - WIDTH + 1, length, line_ptr,
                        COLUMN_STRIDE, CHANNEL_STRIDE, WIDTH,
                    )  # fmt: skip
                convolve_tokens(
                    x, x_token_stride, x_channel_stride, channels, history, tl.minimum(length, WIDTH - 1), taps, bias,
                    out, out_token_stride, out_channel_stride, WIDTH, SILU, pool_ptr, False,
                )  # fmt: skip
        else:
            ptrs, mask = tile_at(out, out_token_stride, out_channel_stride, first, length, channels, BLOCK_T, BLOCK_D)
            tl.store(ptrs, tl.zeros([BLOCK_T, BLOCK_D], tl.float32), mask=mask)


@triton.jit
def ascend_conv_update(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    state_indices_ptr: tl.tensor,
    has_initial_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    jobs: tl.int32,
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
    CHANNEL_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_W: tl.constexpr,
    ROUNDS_HISTORY: tl.constexpr,
) -> None:
    """Advance each sequence, one block of its channels in each job. The state is stored first, since `out` may be x.

    With DIM = 1024 and BLOCK_D = 512, jobs 0 and 1 are the two halves of sequence 0, and jobs 2 and 3 of sequence 1.
    """
    blocks = (DIM + BLOCK_D - 1) // BLOCK_D
    first_job, end, step = grid_stride_range(jobs)
    for job in range(first_job, end, step):
        number = job // blocks
        sequence, row, length, valid = update_bounds(
            starts_ptr, starts_stride, number, num_seqs, num_tokens, max_query_len
        )
        line, live, has_initial = load_state_index(
            state_indices_ptr, state_indices_stride, has_initial_ptr, has_initial_stride, sequence, num_seqs, num_lines,
            -1, null_block_id, True,
        )  # fmt: skip
        channel, channels = tl.cast(job % blocks * BLOCK_D, tl.int64), DIM - job % blocks * BLOCK_D
        x = x_ptr + row.to(tl.int64) * x_row_stride + channel * x_channel_stride
        out = out_ptr + row.to(tl.int64) * out_row_stride + channel * out_channel_stride
        if live & valid:
            taps, bias = load_filter(
                weight_ptr, bias_ptr, channel, channels, WEIGHT_STRIDE, TAP_STRIDE, BIAS_STRIDE, WIDTH, BLOCK_W, BLOCK_D
            )
            line_ptr = pool_ptr + line * LINE_STRIDE + channel * CHANNEL_STRIDE
            first_column = history_column(accepted_ptr, accepted_stride, sequence, num_seqs, max_accepted)
            history = load_history(
                line_ptr + first_column * COLUMN_STRIDE, has_initial, channels, COLUMN_STRIDE, CHANNEL_STRIDE,
                WIDTH, BLOCK_W, BLOCK_D,
            )  # fmt: skip
            # With speculation the line keeps concat(history, x) without its first column.
            kept = (length if accepted_ptr is None else 1) - WIDTH + 1
            keep_tokens(
                x, x_token_stride, x_channel_stride, channels, history, kept, length, line_ptr,
                COLUMN_STRIDE, CHANNEL_STRIDE, WIDTH,
            )  # fmt: skip
            convolve_tokens(
                x, x_token_stride, x_channel_stride, channels, history, length, taps, bias,
                out, out_token_stride, out_channel_stride, WIDTH, SILU, pool_ptr, ROUNDS_HISTORY,
            )  # fmt: skip
        else:
            for token in range(length):
                row_ptr = out + tl.cast(token, tl.int64) * out_token_stride
                store_vector(row_ptr, out_channel_stride, channels, tl.zeros([BLOCK_D], tl.float32))
