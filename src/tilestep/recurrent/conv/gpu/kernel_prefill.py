"""The prefill kernel. A program takes one chunk of one sequence, on a few blocks of channels.

A sequence's first program is the only one to read or write its state line, so programs never race.

A `block` is a block of channels: its pointers into x and out, its mask, and its taps and bias as they were fetched.
A `chunk` holds its offset in a sequence, the sequence's length, whether that is live and whether it has a state.
"""

import triton
import triton.language as tl

from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import find_segment, load_state_index, segment_bounds
from tilestep.recurrent.conv.gpu.kernel_filter import apply_filter, fetch_bias, fetch_taps, sort_taps
from tilestep.recurrent.conv.gpu.kernel_rows import advance_state, convolve_rows, load_history, load_rows, zero_rows


@triton.jit
def _convolve_chunk(
    conv: tl.tuple,
    block: tl.tuple,
    chunk: tl.tuple,
    line_ptrs: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    BLOCK_T: tl.constexpr,
    THREAD_CHANNELS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Convolve a chunk of channel-last x. Threads run along the channels, and the history rolls through registers."""
    x_ptrs, out_ptrs, mask, taps, bias = block
    offset, length, live, resumes = chunk
    count, first = length - offset, offset.to(tl.int64)
    rows = load_rows(x_ptrs + first * x_stride, x_stride, mask, count, BLOCK_T)
    earlier_ptrs = x_ptrs + (first - conv.width + 1) * x_stride
    if line_ptrs is None or conv.width == 1:
        history = load_history(earlier_ptrs, x_stride, mask & (offset > 0), conv.width - 1)
    elif offset == 0:
        # These loads do not depend on those of x, so both are in flight together.
        history = load_history(line_ptrs, conv.column_stride, mask & resumes & live, conv.width - 1)
        advance_state(conv, line_ptrs, x_ptrs, x_stride, mask & live, length, resumes)
    else:
        history = load_history(earlier_ptrs, x_stride, mask, conv.width - 1)
    out_ptrs += first * out_stride
    taps, bias = sort_taps(taps, conv.width, THREAD_CHANNELS), bias.to(tl.float32)
    if live:
        convolve_rows(conv, out_ptrs, out_stride, mask, rows, count, history, taps, bias, PTX)
    else:
        zero_rows(out_ptrs, out_stride, mask, tl.minimum(count, BLOCK_T))


@triton.jit
def _convolve_tile(
    conv: tl.tuple, block: tl.tuple, chunk: tl.tuple, line_ptrs: tl.tensor, BLOCK_T: tl.constexpr, PTX: tl.constexpr
) -> None:
    """Convolve a tile of channel-first x. Threads run along the tokens, and each tap loads its own shifted tile."""
    x_ptrs, out_ptrs, mask, taps, bias = block
    offset, length, live, resumes = chunk
    tokens = (offset + tl.arange(0, BLOCK_T))[None, :]
    inside = mask[:, None] & (tokens < length)
    x_tile = x_ptrs[:, None] + tokens
    window: tl.tuple = ()
    columns: tl.tuple = ()
    for j in tl.static_range(conv.width):
        back = conv.width - 1 - j
        window += (tl.load(x_tile - back, mask=inside & (tokens >= back), other=0.0).to(tl.float32),)
        columns += (tl.broadcast_to(taps[j].to(tl.float32)[:, None], x_tile.shape),)
    if line_ptrs is not None and conv.width > 1:
        if live & (offset == 0):
            history = load_history(line_ptrs, conv.column_stride, mask & resumes, conv.width - 1)
            window = _splice_history(window, history, tokens, conv.width)
            advance_state(conv, line_ptrs, x_ptrs, 1, mask, length, resumes)
    y = apply_filter(conv, window, columns, tl.broadcast_to(bias.to(tl.float32)[:, None], x_tile.shape), PTX)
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
    x: tl.tuple,
    out: tl.tuple,
    conv: tl.tuple,
    batch: tl.tuple,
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

    Each chunk is split among programs by channels. With 2,048 channels, BLOCK_D = 256 and BLOCKS_PER_PROGRAM = 2 it
    has four programs. Each searches for its sequence once, and then takes its two blocks of channels in turn.
    """
    pdl_wait_then_release(PDL)
    programs_per_chunk = (conv.dim + BLOCK_D * BLOCKS_PER_PROGRAM - 1) // (BLOCK_D * BLOCKS_PER_PROGRAM)
    number, starts = tl.program_id(0) // programs_per_chunk, batch.starts
    segment = find_segment(
        starts.ptr, starts.stride, number, batch.num_seqs, batch.num_tokens, batch.search_step, BLOCK_T
    )
    start, length, valid = segment_bounds(starts.ptr, starts.stride, segment, batch.num_seqs, batch.num_tokens)
    offset = (number - start // BLOCK_T - segment) * BLOCK_T
    if offset >= length:
        return

    line, live, resumes = load_state_index(
        batch.state_indices.ptr, batch.state_indices.stride, batch.has_initial.ptr, batch.has_initial.stride,
        segment - 1, batch.num_seqs, batch.num_lines, batch.pad_slot_id, batch.null_block_id, False,
    )  # fmt: skip
    x_ptr = x.ptr + start.to(tl.int64) * x.token_stride
    out_ptr = out.ptr + start.to(tl.int64) * out.token_stride
    for index in tl.range(BLOCKS_PER_PROGRAM, disable_licm=True):
        first_channel = (tl.program_id(0) % programs_per_chunk * BLOCKS_PER_PROGRAM + index) * BLOCK_D
        channels = first_channel + tl.arange(0, BLOCK_D)
        mask = channels < conv.dim
        channels = channels.to(tl.int64)
        taps = fetch_taps(conv, first_channel, BLOCK_D, THREAD_CHANNELS)
        bias = fetch_bias(conv, channels, mask)
        x_ptrs, out_ptrs = x_ptr + channels * x.channel_stride, out_ptr + channels * out.channel_stride
        line_ptrs = (
            None if conv.pool_ptr is None else conv.pool_ptr + line * conv.line_stride + channels * conv.channel_stride
        )
        block, chunk = (x_ptrs, out_ptrs, mask, taps, bias), (offset, length, live & valid, resumes)
        if CHANNEL_FIRST:
            _convolve_tile(conv, block, chunk, line_ptrs, BLOCK_T, PTX)
        else:
            _convolve_chunk(
                conv, block, chunk, line_ptrs, x.token_stride, out.token_stride, BLOCK_T, THREAD_CHANNELS, PTX
            )
