"""Finding a program's sequence, and its state line, on the device.

The token axis is cut into segments: segment 0 is whatever precedes the first sequence, segment i + 1 is sequence i,
and the last is whatever follows. The two outer ones are padding, so every token has exactly one writer.
"""

import triton
import triton.language as tl

from tilestep._core.kernel_steps import load_index

FAN = tl.constexpr(32)  # Segments that one step of the search looks at: a warp's worth, so it needs no barrier.


@triton.jit
def boundary(
    starts_ptr: tl.tensor, stride: tl.tensor, segment: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Where `segment` starts, clamped to the tokens, and whether it needed no clamping."""
    listed = (segment > 0) & (segment <= sequences + 1)
    given = load_index(starts_ptr, segment - 1, stride, listed, tl.where(segment == 0, 0, tokens))
    # Engines pad the list with -1. Taking that for the end keeps the segments in order.
    clamped = tl.where(given < 0, tl.where(segment > 1, tokens, 0), tl.minimum(given, tokens))
    return clamped.to(tl.int32), clamped == given


@triton.jit
def segment_bounds(
    starts_ptr: tl.tensor, stride: tl.tensor, segment: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The segment's first token, its length, and whether it lies within the tokens."""
    start, start_valid = boundary(starts_ptr, stride, segment, sequences, tokens)
    end, end_valid = boundary(starts_ptr, stride, segment + 1, sequences, tokens)
    return start, end - start, start_valid & end_valid


@triton.jit
def find_segment(
    starts_ptr: tl.tensor,
    stride: tl.tensor,
    chunk: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    step: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The segment that owns `chunk`.

    Segment s owns the chunk numbers from start(s) // CHUNK + s. That leaves it enough of them for any length and
    wastes at most one, and it rises with s, so it can be searched with no prefix sum and no table from the host.
    """
    segment = chunk * 0
    while step > 0:
        probes = segment + tl.arange(0, FAN) * step
        start, _ = boundary(starts_ptr, stride, probes, sequences, tokens)
        segment = tl.max(tl.where((probes <= sequences + 1) & (start // CHUNK + probes <= chunk), probes, segment))
        step = tl.where(step > 1, (step + FAN - 1) // FAN, 0)
    return segment


@triton.jit
def read_line(
    lines_ptr: tl.tensor,
    lines_stride: tl.tensor,
    resumes_ptr: tl.tensor,
    resumes_stride: tl.tensor,
    sequence: tl.tensor,
    sequences: tl.tensor,
    pool_lines: tl.tensor,
    pad_id: tl.tensor,
    null_id: tl.tensor,
    RESUME_BY_DEFAULT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The sequence's state line, whether the sequence is live, and whether it starts from that line."""
    listed = (sequence >= 0) & (sequence < sequences)
    if lines_ptr is None:
        line = sequence.to(tl.int64)
    else:
        line = load_index(lines_ptr, sequence, lines_stride, listed, -1)
    if resumes_ptr is None:
        resumes = listed & RESUME_BY_DEFAULT
    else:
        resumes = load_index(resumes_ptr, sequence, resumes_stride, listed, 0) != 0
    return line, listed & (line >= 0) & (line < pool_lines) & (line != pad_id) & (line != null_id), resumes


@triton.jit
def update_bounds(
    starts_ptr: tl.tensor,
    stride: tl.tensor,
    number: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    longest: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The sequence, its first row of x, its length and whether it is valid. With starts, `number` is a segment."""
    if starts_ptr is None:
        sequence, row, length, valid = number, number, tl.cast(longest, tl.int32), longest > 0
    else:
        row, length, valid = segment_bounds(starts_ptr, stride, number, sequences, tokens)
        sequence, valid = number - 1, valid & (length > 0) & (length <= longest)
    return sequence, row, length, valid


@triton.jit
def history_column(
    accepted_ptr: tl.tensor, stride: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, max_accepted: tl.tensor
) -> tl.tensor:
    """Where in its line a sequence's history starts."""
    column = tl.full([], 0, tl.int64)
    if accepted_ptr is not None:
        accepted = load_index(accepted_ptr, sequence, stride, (sequence >= 0) & (sequence < sequences), 1)
        column = tl.minimum(tl.maximum(accepted, 1), max_accepted) - 1
    return column
