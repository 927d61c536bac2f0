"""The device's side of a `StateBatch`: finding a program's sequence, and its state line.

The token axis is cut into segments: segment 0 is whatever precedes the first sequence, segment i + 1 is sequence i,
and the last is whatever follows. The two outer ones are padding, so every token has exactly one writer.
"""

import triton
import triton.language as tl

from tilestep._device.indexing import load_index
from tilestep.recurrent.common.batch import SEARCH_WIDTH

_SEARCH_WIDTH = tl.constexpr(SEARCH_WIDTH)


@triton.jit
def segment_start(
    starts_ptr: tl.tensor, stride: tl.tensor, segment: tl.tensor, num_seqs: tl.tensor, num_tokens: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Where `segment` starts, clamped to the tokens, and whether it needed no clamping."""
    in_range = (segment > 0) & (segment <= num_seqs + 1)
    given = load_index(starts_ptr, segment - 1, stride, in_range, tl.where(segment == 0, 0, num_tokens))
    # Engines pad the list with -1. Taking that for the end keeps the segments in order.
    clamped = tl.where(given < 0, tl.where(segment > 1, num_tokens, 0), tl.minimum(given, num_tokens))
    return clamped.to(tl.int32), clamped == given


@triton.jit
def segment_bounds(
    starts_ptr: tl.tensor, stride: tl.tensor, segment: tl.tensor, num_seqs: tl.tensor, num_tokens: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The segment's first token, its length, and whether it lies within the tokens."""
    start, start_valid = segment_start(starts_ptr, stride, segment, num_seqs, num_tokens)
    end, end_valid = segment_start(starts_ptr, stride, segment + 1, num_seqs, num_tokens)
    return start, end - start, start_valid & end_valid


@triton.jit
def find_segment(
    starts_ptr: tl.tensor,
    stride: tl.tensor,
    chunk: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    step: tl.tensor,
    BLOCK_T: tl.constexpr,
) -> tl.tensor:
    """The segment that owns `chunk`.

    Segment s owns the chunk numbers from start(s) // BLOCK_T + s. With BLOCK_T = 4 and segments that start at 0, 0, 6
    and 8, their first chunks are 0, 1, 3 and 5. That leaves each segment enough chunks for any length and wastes at
    most one. It also rises with s, so it can be searched with no prefix sum and no table from the host.
    """
    segment = chunk * 0
    while step > 0:
        probes = segment + tl.arange(0, _SEARCH_WIDTH) * step
        start, _ = segment_start(starts_ptr, stride, probes, num_seqs, num_tokens)
        segment = tl.max(tl.where((probes <= num_seqs + 1) & (start // BLOCK_T + probes <= chunk), probes, segment))
        step = tl.where(step > 1, (step + _SEARCH_WIDTH - 1) // _SEARCH_WIDTH, 0)
    return segment


@triton.jit
def load_state_index(
    state_indices_ptr: tl.tensor,
    state_indices_stride: tl.tensor,
    has_initial_ptr: tl.tensor,
    has_initial_stride: tl.tensor,
    sequence: tl.tensor,
    num_seqs: tl.tensor,
    num_lines: tl.tensor,
    pad_slot_id: tl.tensor,
    null_block_id: tl.tensor,
    HAS_INITIAL_BY_DEFAULT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The sequence's state line, whether the sequence is live (is not padding), and whether it has a state."""
    in_range = (sequence >= 0) & (sequence < num_seqs)
    if state_indices_ptr is None:
        line = sequence.to(tl.int64)
    else:
        line = load_index(state_indices_ptr, sequence, state_indices_stride, in_range, -1)
    if has_initial_ptr is None:
        has_initial = in_range & HAS_INITIAL_BY_DEFAULT
    else:
        has_initial = load_index(has_initial_ptr, sequence, has_initial_stride, in_range, 0) != 0
    return (
        line,
        in_range & (line >= 0) & (line < num_lines) & (line != pad_slot_id) & (line != null_block_id),
        has_initial,
    )


@triton.jit
def update_bounds(
    starts_ptr: tl.tensor,
    stride: tl.tensor,
    number: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    max_query_len: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """An update's sequence, its first row of x, its length and whether it is valid.

    `number` counts sequences or, in a packed batch, segments.
    """
    if starts_ptr is None:
        sequence, row, length, valid = number, number, tl.cast(max_query_len, tl.int32), max_query_len > 0
    else:
        row, length, valid = segment_bounds(starts_ptr, stride, number, num_seqs, num_tokens)
        sequence, valid = number - 1, valid & (length > 0) & (length <= max_query_len)
    return sequence, row, length, valid


@triton.jit
def history_column(
    accepted_ptr: tl.tensor, stride: tl.tensor, sequence: tl.tensor, num_seqs: tl.tensor, max_accepted: tl.tensor
) -> tl.tensor:
    """Where in its line a sequence's history starts."""
    column = tl.full([], 0, tl.int64)
    if accepted_ptr is not None:
        accepted = load_index(accepted_ptr, sequence, stride, (sequence >= 0) & (sequence < num_seqs), 1)
        column = tl.minimum(tl.maximum(accepted, 1), max_accepted) - 1
    return column
