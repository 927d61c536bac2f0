"""The prefill kernel: a program takes one chunk of one sequence, on a few blocks of channels.

A sequence's first program is the only one to read or write its state line, so programs never race.
"""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import take_turn
from tilestep.conv.kernel_filter import apply_filter, fetch_bias, fetch_taps, sort_taps
from tilestep.conv.kernel_rows import advance_state, convolve_rows, load_history, load_rows, zero_rows
from tilestep.conv.kernel_sequences import find_segment, read_line, segment_bounds


@triton.jit
def _convolve_chunk(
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
    LANES: tl.constexpr,
    SILU: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Threads run along the channels, and the history rolls through registers."""
    count, first = length - offset, offset.to(tl.int64)
    rows = load_rows(x_ptrs + first * x_stride, x_stride, mask, count, CHUNK)
    earlier_ptrs = x_ptrs + (first - WIDTH + 1) * x_stride
    if line_ptrs is None or WIDTH == 1:
        history = load_history(earlier_ptrs, x_stride, mask & (offset > 0), WIDTH - 1)
    elif offset == 0:
        # With no load from x ahead of them to wait for, these travel with the rows.
        history = load_history(line_ptrs, column_stride, mask & resumes & live, WIDTH - 1)
        advance_state(line_ptrs, column_stride, x_ptrs, x_stride, mask & live, length, resumes, WIDTH - 1)
    else:
        history = load_history(earlier_ptrs, x_stride, mask, WIDTH - 1)
    out_ptrs += first * out_stride
    taps, bias = sort_taps(taps, WIDTH, LANES), bias.to(tl.float32)
    if live:
        convolve_rows(out_ptrs, out_stride, mask, rows, count, history, taps, bias, CHUNK, WIDTH, SILU, PTX)
    else:
        zero_rows(out_ptrs, out_stride, mask, tl.minimum(count, CHUNK))


@triton.jit
def _convolve_tile(
    out_ptrs: tl.tensor,
    x_ptrs: tl.tensor,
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
    x_tile = x_ptrs[:, None] + tokens
    window: tl.tuple = ()
    columns: tl.tuple = ()
    for j in tl.static_range(WIDTH):
        window += (
            tl.load(x_tile - (WIDTH - 1 - j), mask=inside & (tokens >= WIDTH - 1 - j), other=0.0).to(tl.float32),
        )
        columns += (tl.broadcast_to(taps[j].to(tl.float32)[:, None], x_tile.shape),)
    if line_ptrs is not None and WIDTH > 1:
        if live & (offset == 0):
            history = load_history(line_ptrs, column_stride, mask & resumes, WIDTH - 1)
            window = _splice_history(window, history, tokens, WIDTH)
            advance_state(line_ptrs, column_stride, x_ptrs, 1, mask, length, resumes, WIDTH - 1)
    y = apply_filter(window, columns, tl.broadcast_to(bias.to(tl.float32)[:, None], x_tile.shape), WIDTH, SILU, PTX)
    tl.store(out_ptrs[:, None] + tokens, tl.where(live, y, 0.0), mask=inside)


@triton.jit
def _splice_history(window: tl.tuple, history: tl.tuple, tokens: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Tap j of token t reads column t + j of concat(history, x)."""
    spliced: tl.tuple = ()
    for j in tl.static_range(WIDTH):
        tile = window[j]
        for column in tl.static_range(j, WIDTH - 1):
            tile = tl.where(tokens == column - j, history[column][:, None], tile)
        spliced += (tile,)
    return spliced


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
    WEIGHT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
    CHANNEL_FIRST: tl.constexpr,
    PTX: tl.constexpr,
    BLOCKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes BLOCKS blocks of channels in turn, so that one search serves them all."""
    take_turn(CHAINED)
    spread = (DIM + BLOCK_DIM * BLOCKS - 1) // (BLOCK_DIM * BLOCKS)
    chunk = tl.program_id(0) // spread
    segment = find_segment(starts_ptr, starts_stride, chunk, sequences, tokens, search_step, CHUNK)
    start, length, valid = segment_bounds(starts_ptr, starts_stride, segment, sequences, tokens)
    offset = (chunk - start // CHUNK - segment) * CHUNK
    if offset >= length:
        return

    line, live, resumes = read_line(
        lines_ptr, lines_stride, resumes_ptr, resumes_stride, segment - 1, sequences, pool_lines, pad_id, null_id, False
    )
    x_ptr += start.to(tl.int64) * x_token_stride
    out_ptr += start.to(tl.int64) * out_token_stride
    for turn in tl.range(BLOCKS, disable_licm=True):
        block = tl.program_id(0) % spread * BLOCKS + turn
        channels = block * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
        mask = channels < DIM
        channels = channels.to(tl.int64)
        taps = fetch_taps(weight_ptr, block * BLOCK_DIM, WEIGHT_STRIDE, TAP_STRIDE, DIM, WIDTH, BLOCK_DIM, LANES)
        bias = fetch_bias(bias_ptr, channels, mask, BIAS_STRIDE)
        x_ptrs, out_ptrs = x_ptr + channels * x_channel_stride, out_ptr + channels * out_channel_stride
        line_ptrs = None if state_ptr is None else state_ptr + line * LINE_STRIDE + channels * STATE_CHANNEL_STRIDE
        if CHANNEL_FIRST:
            _convolve_tile(
                out_ptrs, x_ptrs, line_ptrs, COLUMN_STRIDE, mask, offset, length, live & valid, resumes, taps, bias,
                CHUNK, WIDTH, SILU, PTX,
            )  # fmt: skip
        else:
            _convolve_chunk(
                out_ptrs, out_token_stride, x_ptrs, x_token_stride, line_ptrs, COLUMN_STRIDE, mask, offset, length,
                live & valid, resumes, taps, bias, CHUNK, WIDTH, LANES, SILU, PTX,
            )  # fmt: skip
