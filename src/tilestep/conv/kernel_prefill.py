"""The prefill kernel: a program takes one chunk of one sequence, on one block of channels.

A sequence's first program is the only one to read or write its state line, so programs never race.
"""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import take_turn
from tilestep.conv.kernel_filter import apply_filter, load_bias, load_taps
from tilestep.conv.kernel_rows import advance_state, convolve_rows, load_history, load_rows, zero_rows
from tilestep.conv.kernel_sequences import find_segment, read_line, segment_bounds


@triton.jit
def _convolve_tile(
    out_ptrs: tl.tensor,
    out_stride: tl.tensor,
    x_ptrs: tl.tensor,
    x_stride: tl.tensor,
    line_ptrs: tl.tensor,
    column_stride: tl.tensor,
    mask: tl.tensor,
    offset: tl.tensor,
    length: tl.tensor,
    live: tl.tensor,
    resumes: tl.tensor,
    taps: tl.tuple,
    bias: tl.tensor,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """For channel-first x: threads run along the tokens, and each tap loads its own shifted tile."""
    tokens = (offset + tl.arange(0, CHUNK))[None, :]
    inside = mask[:, None] & (tokens < length)
    x_tile = x_ptrs[:, None] + tokens.to(tl.int64) * x_stride
    window: tl.tuple = ()
    columns: tl.tuple = ()
    for j in tl.static_range(WIDTH):
        back = tl.cast(WIDTH - 1 - j, tl.int64)
        shifted = tl.load(x_tile - back * x_stride, mask=inside & (tokens >= WIDTH - 1 - j), other=0.0).to(tl.float32)
        if line_ptrs is not None and j < WIDTH - 1:
            if (offset == 0) & resumes & live:
                early = tokens < WIDTH - 1 - j
                old = tl.load(line_ptrs[:, None] + (tokens + j).to(tl.int64) * column_stride, mask=inside & early)
                shifted = tl.where(early, old.to(tl.float32), shifted)
        window += (shifted,)
        columns += (tl.broadcast_to(taps[j][:, None], shifted.shape),)
    y = apply_filter(window, columns, tl.broadcast_to(bias[:, None], x_tile.shape), WIDTH, SILU, PTX)
    tl.store(out_ptrs[:, None] + tokens.to(tl.int64) * out_stride, tl.where(live, y, 0.0), mask=inside)


@triton.jit
def conv_prefill(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    resumes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.int32,
    sequences: tl.int32,
    search_step: tl.int32,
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
    WEIGHT_STRIDES: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
    CHANNEL_FIRST: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    blocks = (DIM + BLOCK_DIM - 1) // BLOCK_DIM
    chunk = tl.program_id(0) // blocks
    segment = find_segment(starts_ptr, starts_stride, chunk, sequences, tokens, search_step, CHUNK)
    start, length, valid = segment_bounds(starts_ptr, starts_stride, segment, sequences, tokens)
    offset = (chunk - start // CHUNK - segment) * CHUNK
    if offset >= length:
        return

    line, live, resumes = read_line(
        lines_ptr, lines_stride, resumes_ptr, resumes_stride, segment - 1, sequences, pool_lines, pad_id, null_id, False
    )
    first_channel = tl.program_id(0) % blocks * BLOCK_DIM
    channels = first_channel + tl.arange(0, BLOCK_DIM)
    mask = channels < DIM
    channels = channels.to(tl.int64)
    x_ptrs = x_ptr + start.to(tl.int64) * x_token_stride + channels * x_channel_stride
    out_ptrs = out_ptr + start.to(tl.int64) * out_token_stride + channels * out_channel_stride
    if not CHANNEL_FIRST:
        count = length - offset
        rows = load_rows(x_ptrs + offset.to(tl.int64) * x_token_stride, x_token_stride, mask, count, CHUNK)
        halo_ptrs = x_ptrs + (offset - WIDTH + 1).to(tl.int64) * x_token_stride
        history = load_history(halo_ptrs, x_token_stride, mask & (offset > 0), WIDTH - 1)
    taps = load_taps(weight_ptr, first_channel, WEIGHT_STRIDES, DIM, WIDTH, BLOCK_DIM, LANES)
    bias = load_bias(bias_ptr, channels, mask, BIAS_STRIDE)
    live &= valid
    if state_ptr is None:
        line_ptrs = None
    else:
        line_ptrs = state_ptr + line * LINE_STRIDE + channels * STATE_CHANNEL_STRIDE

    if CHANNEL_FIRST:
        _convolve_tile(
            out_ptrs, out_token_stride, x_ptrs, x_token_stride, line_ptrs, COLUMN_STRIDE, mask,
            offset, length, live, resumes, taps, bias, CHUNK, WIDTH, SILU, PTX,
        )  # fmt: skip
    if state_ptr is not None and WIDTH > 1:
        if live & (offset == 0):
            if not CHANNEL_FIRST:
                history = load_history(line_ptrs, COLUMN_STRIDE, mask & resumes, WIDTH - 1)
            advance_state(line_ptrs, COLUMN_STRIDE, x_ptrs, x_token_stride, mask, length, resumes, WIDTH - 1)
    if not CHANNEL_FIRST:
        out_ptrs += offset.to(tl.int64) * out_token_stride
        if live:
            convolve_rows(out_ptrs, out_token_stride, mask, rows, count, history, taps, bias, CHUNK, WIDTH, SILU, PTX)
        else:
            zero_rows(out_ptrs, out_token_stride, mask, tl.minimum(count, CHUNK))
