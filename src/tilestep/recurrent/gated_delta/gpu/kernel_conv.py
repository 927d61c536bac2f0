"""The prefill's first launch: the conv, from the projection's rows and column order into packed, plain scratch.

A `block` is a program's channels in qkvz: the pointers to their columns in row 0, the row stride, and their mask.
"""

import triton
import triton.language as tl

from tilestep._device.math import narrow
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.conv.gpu.kernel_filter import apply_filter, fetch_bias, fetch_taps, sort_taps
from tilestep.recurrent.conv.gpu.kernel_rows import load_history, store_rows
from tilestep.recurrent.gated_delta.gpu.kernel_steps import find_chunk, load_checkpoint, open_sequence, row_of


@triton.jit
def _columns_of(sizes: tl.tuple, channels: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The column of qkvz that feeds each conv channel. Runs of RUN channels stay together."""
    columns = channels
    if sizes.interleaved:
        values: tl.constexpr = sizes.group * sizes.V
        key, value = channels % sizes.key_dim, channels - 2 * sizes.key_dim
        key_columns = channels // sizes.key_dim * sizes.K + key // sizes.K * sizes.key_step + key % sizes.K
        value_columns = sizes.v_offset + value // values * sizes.value_step + value % values
        columns = tl.max_contiguous(tl.multiple_of(tl.where(value < 0, key_columns, value_columns), RUN), RUN)
    return columns


@triton.jit
def _load_tokens(
    batch: tl.tuple, block: tl.tuple, first: tl.tensor, count: tl.tensor, TOKENS: tl.constexpr
) -> tl.tuple:
    """Start the loads of up to TOKENS packed tokens from `first`. Those past `count` are zeros."""
    column_ptrs, row_stride, mask = block
    rows: tl.tuple = ()
    for i in tl.static_range(TOKENS):
        row, found = row_of(batch, first + i, i < count)
        rows += (tl.load(column_ptrs + row * row_stride, mask=mask & found, other=0.0),)
    return rows


@triton.jit
def _widened(rows: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    wide: tl.tuple = ()
    for i in tl.static_range(COUNT):
        wide += (rows[i].to(tl.float32),)
    return wide


@triton.jit
def _history_after(
    batch: tl.tuple, block: tl.tuple, history: tl.tuple, start: tl.tensor, tokens: tl.tensor
) -> tl.tuple:
    """The history after a sequence's first `tokens`. If those are few, some of the old `history` remains."""
    count = tl.minimum(tokens, len(history))
    last = _load_tokens(batch, block, start + tokens - count, count, len(history))
    for i in tl.static_range(len(history)):
        if i < count:
            history = history[1:] + (last[i].to(tl.float32),)
    return history


@triton.jit
def _advance_lines(
    batch: tl.tuple,
    conv: tl.tuple,
    checkpoints: tl.tuple,
    block: tl.tuple,
    channel_ptrs: tl.tensor,
    history: tl.tuple,
    sequence: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    line: tl.tensor,
) -> None:
    """Leave the sequence's last inputs in its line, and those before its checkpoint in that line."""
    kept: tl.constexpr = conv.width - 1
    _, _, mask = block
    offset, checkpoint_line = load_checkpoint(batch, checkpoints, sequence, length)
    if offset > 0:
        before = _history_after(batch, block, history, start, offset)
        store_rows(channel_ptrs + checkpoint_line * conv.line_stride, conv.column_stride, before, mask, 0, kept)
    last = _history_after(batch, block, history, start, length)
    # Every thread must have read the old columns before another overwrites them.
    tl.debug_barrier()
    store_rows(channel_ptrs + line * conv.line_stride, conv.column_stride, last, mask, 0, kept)


@triton.jit
def delta_conv(
    qkvz: tl.tuple,
    mixed_ptr: tl.tensor,
    sizes: tl.tuple,
    conv: tl.tuple,
    batch: tl.tuple,
    has_initial: tl.tuple,
    checkpoints: tl.tuple,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
    THREAD_CHANNELS: tl.constexpr,
    RUN: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write q|k|v, not yet normalised, to `mixed`, [tokens, conv channels].

    The schedule is `conv_prefill`'s. With BLOCK_T = 8, BLOCK_D = 512 and 8,192 channels, a sequence of 20 tokens has
    3 chunks of 16 programs. Only the programs of its first chunk touch its conv state.
    """
    pdl_wait_then_release(PDL)
    blocks: tl.constexpr = (sizes.conv_dim + BLOCK_D - 1) // BLOCK_D
    kept: tl.constexpr = conv.width - 1
    sequence, start, length, valid, offset = find_chunk(batch, tl.program_id(0) // blocks, BLOCK_T)
    line, live, resumes = open_sequence(batch, has_initial, sequence, start, valid, False)
    if ~live | (offset >= length):
        return

    first = tl.program_id(0) % blocks * BLOCK_D
    channels = first + tl.arange(0, BLOCK_D)
    mask = channels < sizes.conv_dim
    column_ptrs = qkvz.ptr + _columns_of(sizes, channels, RUN).to(tl.int64) * qkvz.column_stride
    channels = channels.to(tl.int64)
    block, count = (column_ptrs, qkvz.row_stride, mask), length - offset
    rows = _load_tokens(batch, block, start + offset, count, BLOCK_T)
    taps = fetch_taps(conv, first, BLOCK_D, THREAD_CHANNELS)
    bias = fetch_bias(conv, channels, mask)
    if conv.width == 1:
        history = ()
    elif offset == 0:
        channel_ptrs = conv.pool_ptr + channels * conv.channel_stride
        history = load_history(channel_ptrs + line * conv.line_stride, conv.column_stride, mask & resumes, kept)
        _advance_lines(batch, conv, checkpoints, block, channel_ptrs, history, sequence, start, length, line)
    else:
        history = _widened(_load_tokens(batch, block, start + offset - kept, offset, kept), kept)
    taps, bias = sort_taps(taps, conv.width, THREAD_CHANNELS), bias.to(tl.float32)
    mixed_ptrs = mixed_ptr + (start + offset).to(tl.int64) * sizes.conv_dim + channels
    for i in tl.static_range(BLOCK_T):
        window = history + (rows[i].to(tl.float32),)
        y = narrow(apply_filter(conv, window, taps, bias, PTX), mixed_ptr.dtype.element_ty)
        tl.store(mixed_ptrs + i * sizes.conv_dim, y, mask=mask & (i < count))
        history = window[1:]
