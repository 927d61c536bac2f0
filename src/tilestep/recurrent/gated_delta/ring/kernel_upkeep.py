"""The kernels that run between a ring's steps."""

import triton
import triton.language as tl

from tilestep._device.indexing import load_index
from tilestep._device.pdl import pdl_wait_then_release
from tilestep.recurrent.common.kernel_batch import update_bounds
from tilestep.recurrent.conv.gpu.kernel_rows import load_rows
from tilestep.recurrent.gated_delta.gpu.kernel_steps import open_sequence
from tilestep.recurrent.gated_delta.ring.kernel_ring import find_tokens, fold


@triton.jit
def _move_cursor(ring: tl.tuple, line: tl.tensor, start: tl.tensor, count: tl.tensor) -> None:
    cursor_ptr = ring.cursors.ptr + line * ring.cursors.row_stride
    tl.store(cursor_ptr, start)
    tl.store(cursor_ptr + ring.cursors.column_stride, count)


@triton.jit
def delta_ring_accept(
    conv: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    accepted: tl.tuple,
    max_query_len: tl.int32,
    BLOCK_D: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Move BLOCK_D channels of the conv's history to the front of its line. Block 0 moves the cursor too."""
    pdl_wait_then_release(PDL)
    number, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    sequence, start, length, valid = update_bounds(
        batch.starts.ptr, batch.starts.stride, number, batch.num_seqs, batch.num_tokens, max_query_len
    )
    line, live, _ = open_sequence(batch, None, sequence, start, valid, True)
    if not live:
        return
    kept = length
    if accepted.ptr is not None:
        kept = tl.minimum(tl.maximum(load_index(accepted.ptr, sequence, accepted.stride, live, 1), 1), length).to(
            tl.int32
        )
    channels = block * BLOCK_D + tl.arange(0, BLOCK_D)
    ptrs = conv.pool_ptr + line * conv.line_stride + channels.to(tl.int64) * conv.channel_stride
    moves = (channels < conv.dim) & (kept > 1)
    history_ptrs = ptrs + (kept - 1).to(tl.int64) * conv.column_stride
    history = load_rows(history_ptrs, conv.column_stride, moves, conv.width - 1, conv.width - 1)
    oldest, count = find_tokens(ring, line, sequence, block == 0)
    tl.debug_barrier()  # Every thread must have read the old values before another overwrites them.
    for column in tl.static_range(conv.width - 1):
        tl.store(ptrs + tl.full([], column, tl.int64) * conv.column_stride, history[column], moves)
    if block == 0:
        folded = tl.where(count + length > ring.WINDOW, count, 0)
        _move_cursor(ring, line, (oldest + folded) % ring.ROWS, count - folded + kept)


@triton.jit
def delta_ring_flush(sizes: tl.tuple, pool: tl.tuple, ring: tl.tuple, batch: tl.tuple, PDL: tl.constexpr) -> None:
    """Fold the ring of one value head of one sequence."""
    pdl_wait_then_release(PDL)
    sequence, head = tl.program_id(0) // sizes.v_heads, tl.program_id(0) % sizes.v_heads
    line, live, _ = open_sequence(batch, None, sequence, sequence, sequence >= 0, True)
    oldest, count = find_tokens(ring, line, sequence, live)
    if count > 0:
        fold(ring, pool, sizes, (line, head, oldest, count))


@triton.jit
def delta_ring_reset(ring: tl.tuple, batch: tl.tuple, PDL: tl.constexpr) -> None:
    """Empty one sequence's ring. This is a launch of its own, since every program of the fold reads the cursor."""
    pdl_wait_then_release(PDL)
    sequence = tl.program_id(0)
    line, live, _ = open_sequence(batch, None, sequence, sequence, sequence >= 0, True)
    if live:
        _move_cursor(ring, line, 0, 0)
