"""The prefill kernel. A program takes one chunk of one sequence, on a few blocks of channels.

A sequence's first program is the only one to read or write its state line, so programs never race.
"""

import triton
import triton.language as tl

from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import find_segment, load_state_index, segment_bounds
from tilestep.recurrent.conv.gpu.kernel_filter import apply_filter, fetch_bias, fetch_taps, sort_taps
from tilestep.recurrent.conv.gpu.kernel_rows import advance_state, convolve_rows, load_history, load_rows, zero_rows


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
    has_initial: tl.tensor,
    taps: tl.tuple,
    bias: tl.tensor,
    BLOCK_T: tl.constexpr,
    WIDTH: tl.constexpr,
    THREAD_CHANNELS: tl.constexpr,
    SILU: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Convolve a chunk of channel-last x. Threads run along the channels, and the history rolls through registers."""
    count, first = length - offset, offset.to(tl.int64)
    rows = load_rows(x_ptrs + first * x_stride, x_stride, mask, count, BLOCK_T)
    earlier_ptrs = x_ptrs + (first - WIDTH + 1) * x_stride
    if line_ptrs is None or WIDTH == 1:
        history = load_history(earlier_ptrs, x_stride, mask & (offset > 0), WIDTH - 1)
    elif offset == 0:
        # These loads do not depend on those of x, so both are in flight together.
        history = load_history(line_ptrs, column_stride, mask & has_initial & live, WIDTH - 1)
        advance_state(line_ptrs, column_stride, x_ptrs, x_stride, mask & live, length, has_initial, WIDTH - 1)
    else:
        history = load_history(earlier_ptrs, x_stride, mask, WIDTH - 1)
    out_ptrs += first * out_stride
    taps, bias = sort_taps(taps, WIDTH, THREAD_CHANNELS), bias.to(tl.float32)
    if live:
        convolve_rows(out_ptrs, out_stride, mask, rows, count, history, taps, bias, BLOCK_T, WIDTH, SILU, PTX)
    else:
        zero_rows(out_ptrs, out_stride, mask, tl.minimum(count, BLOCK_T))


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
    has_initial: tl.tensor,
    taps: tl.tuple,
    bias: tl.tensor,
    BLOCK_T: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Convolve a tile of channel-first x. Threads run along the tokens, and each tap loads its own shifted tile."""
    tokens = (offset + tl.arange(0, BLOCK_T))[None, :]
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
            history = load_history(line_ptrs, column_stride, mask & has_initial, WIDTH - 1)
            window = _splice_history(window, history, tokens, WIDTH)
            advance_state(line_ptrs, column_stride, x_ptrs, 1, mask, length, has_initial, WIDTH - 1)
    y = apply_filter(window, columns, tl.broadcast_to(bias.to(tl.float32)[:, None], x_tile.shape), WIDTH, SILU, PTX)
    tl.store(out_ptrs[:, None] + tokens, tl.where(live, y, 0.0), mask=inside)


@triton.jit
def _splice_history(window: tl.tuple, history: tl.tuple, tokens: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Put the history into the first tokens' windows: tap j of token t reads column t + j of concat(history, x)."""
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
    state_indices_ptr: tl.tensor,
    has_initial_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    num_seqs: tl.int32,
    search_step: tl.int32,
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
    CHANNEL_FIRST: tl.constexpr,
    PTX: tl.constexpr,
    BLOCKS_PER_PROGRAM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolve packed sequences, whose lengths only the device knows.

    With BLOCK_T = 4 and lengths [6, 2], the grid has 8 // 4 + 2 + 2 = 6 chunks. Chunk 1 is tokens 0-3 and chunk 2 is
    tokens 4-5, both of sequence 0, and chunk 3 is sequence 1. Chunks 0, 4 and 5 find no token and return at once.

    Each chunk is split among programs by channels. With DIM = 2048, BLOCK_D = 256 and BLOCKS_PER_PROGRAM = 2 it has
    four programs. Each searches for its sequence once, and then takes its two blocks of channels in turn.
    """
    pdl_wait_then_release(PDL)
    programs_per_chunk = (DIM + BLOCK_D * BLOCKS_PER_PROGRAM - 1) // (BLOCK_D * BLOCKS_PER_PROGRAM)
    chunk = tl.program_id(0) // programs_per_chunk
    segment = find_segment(starts_ptr, starts_stride, chunk, num_seqs, num_tokens, search_step, BLOCK_T)
    start, length, valid = segment_bounds(starts_ptr, starts_stride, segment, num_seqs, num_tokens)
    offset = (chunk - start // BLOCK_T - segment) * BLOCK_T
    if offset >= length:
        return

    line, live, has_initial = load_state_index(
        state_indices_ptr, state_indices_stride, has_initial_ptr, has_initial_stride, segment - 1, num_seqs, num_lines,
        pad_slot_id, null_block_id, False,
    )  # fmt: skip
    x_ptr += start.to(tl.int64) * x_token_stride
    out_ptr += start.to(tl.int64) * out_token_stride
    for index in tl.range(BLOCKS_PER_PROGRAM, disable_licm=True):
        block = tl.program_id(0) % programs_per_chunk * BLOCKS_PER_PROGRAM + index
        channels = block * BLOCK_D + tl.arange(0, BLOCK_D)
        mask = channels < DIM
        channels = channels.to(tl.int64)
        taps = fetch_taps(
            weight_ptr, block * BLOCK_D, WEIGHT_CHANNEL_STRIDE, TAP_STRIDE, DIM, WIDTH, BLOCK_D, THREAD_CHANNELS
        )
        bias = fetch_bias(bias_ptr, channels, mask, BIAS_STRIDE)
        x_ptrs, out_ptrs = x_ptr + channels * x_channel_stride, out_ptr + channels * out_channel_stride
        line_ptrs = None if state_ptr is None else state_ptr + line * LINE_STRIDE + channels * STATE_CHANNEL_STRIDE
        if CHANNEL_FIRST:
            _convolve_tile(
                out_ptrs, x_ptrs, line_ptrs, COLUMN_STRIDE, mask, offset, length, live & valid, has_initial, taps, bias,
                BLOCK_T, WIDTH, SILU, PTX,
            )  # fmt: skip
        else:
            _convolve_chunk(
                out_ptrs, out_token_stride, x_ptrs, x_token_stride, line_ptrs, COLUMN_STRIDE, mask, offset, length,
                live & valid, has_initial, taps, bias, BLOCK_T, WIDTH, THREAD_CHANNELS, SILU, PTX,
            )  # fmt: skip
