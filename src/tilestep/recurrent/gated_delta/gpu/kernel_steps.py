"""Steps that the delta rule's kernels share. Their tuples are in `operands.py`, here and in `recurrent/common`."""

import triton
import triton.language as tl

from tilestep._device.cache import prefetch
from tilestep._device.indexing import load_index
from tilestep._device.math import dot_operand, sigmoid
from tilestep.recurrent.common.kernel_batch import find_segment, load_state_index, segment_bounds
from tilestep.recurrent.gated_delta.kernel_gates import log_decay_of


@triton.jit
def row_of(batch: tl.tuple, token: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, ...]:
    """The row of qkvz, ba and out that holds each packed token, and whether it is `wanted` and has one."""
    if batch.rows.ptr is None:
        row, found = token.to(tl.int64), wanted
    else:
        row = load_index(batch.rows.ptr, token, batch.rows.stride, wanted, -1)
        found = (row >= 0) & (row < batch.num_rows)
    return row, found


@triton.jit
def is_line(batch: tl.tuple, line: tl.tensor) -> tl.tensor:
    return (line >= 0) & (line < batch.num_lines) & (line != batch.null_block_id)


@triton.jit
def _entry(entries: tl.tuple, sequence: tl.tensor) -> tl.tensor:
    """The sequence's entry, or 0 if it has none."""
    return load_index(entries.ptr, sequence, entries.stride, (sequence >= 0) & (sequence < entries.size), 0)


@triton.jit
def open_sequence(
    batch: tl.tuple,
    has_initial: tl.tuple,
    sequence: tl.tensor,
    start: tl.tensor,
    valid: tl.tensor,
    HAS_INITIAL_BY_DEFAULT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The sequence's line, whether it is live and whether it has a state. `valid` says that it has tokens."""
    line, live, resumes = load_state_index(
        batch.state_indices.ptr, batch.state_indices.stride, None, 0, sequence, batch.num_seqs, batch.num_lines, -1,
        batch.null_block_id, HAS_INITIAL_BY_DEFAULT,
    )  # fmt: skip
    if has_initial is not None:
        resumes = _entry(has_initial, sequence) != 0
    _, has_row = row_of(batch, start, valid)
    return line, live & has_row, resumes


@triton.jit
def chunked_bounds(batch: tl.tuple, segment: tl.tensor) -> tuple[tl.tensor, ...]:
    """`segment_bounds`, with a length of 0 for a single token, which the update kernel takes."""
    start, length, valid = segment_bounds(
        batch.starts.ptr, batch.starts.stride, segment, batch.num_seqs, batch.num_tokens
    )
    return start, tl.where(length > 1, length, 0), valid & (length > 1)


@triton.jit
def find_chunk(batch: tl.tuple, chunk: tl.tensor, BLOCK_T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The chunk's sequence, `chunked_bounds`, and how far into the sequence the chunk starts."""
    segment = find_segment(
        batch.starts.ptr, batch.starts.stride, chunk, batch.num_seqs, batch.num_tokens, batch.search_step, BLOCK_T
    )
    start, length, valid = chunked_bounds(batch, segment)
    return segment - 1, start, length, valid, (chunk - start // BLOCK_T - segment) * BLOCK_T


@triton.jit
def load_checkpoint(
    batch: tl.tuple, checkpoints: tl.tuple, sequence: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A live sequence's checkpoint offset, which is 0 if nothing is to be stored, and its line."""
    offset, line = _entry(checkpoints.offsets, sequence), _entry(checkpoints.lines, sequence)
    stores = (offset > 0) & (offset <= length) & is_line(batch, line)
    return tl.where(stores, offset, 0).to(tl.int32), line


@triton.jit
def load_gates(
    gates: tl.tuple, sizes: tl.tuple, head: tl.tensor, row: tl.tensor, found: tl.tensor, PTX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A value head's beta and log decay. A row that was not found reads as zeros."""
    column = (head // sizes.group * sizes.gate_step + head % sizes.group).to(tl.int64)
    row_ptrs = gates.ba.ptr + row * gates.ba.row_stride
    b = tl.load(row_ptrs + column * gates.ba.column_stride, mask=found, other=0.0)
    a = tl.load(row_ptrs + (column + sizes.a_offset) * gates.ba.column_stride, mask=found, other=0.0)
    a_log = tl.load(gates.a_log.ptr + head.to(tl.int64) * gates.a_log.stride)
    dt_bias = tl.load(gates.dt_bias.ptr + head.to(tl.int64) * gates.dt_bias.stride)
    return sigmoid(b.to(tl.float32), PTX) * gates.max_beta, log_decay_of(a, a_log, dt_bias)


@triton.jit
def prefetch_gates(gates: tl.tuple, head: tl.tensor) -> None:
    prefetch(gates.a_log.ptr + head.to(tl.int64) * gates.a_log.stride, head >= 0)
    prefetch(gates.dt_bias.ptr + head.to(tl.int64) * gates.dt_bias.stride, head >= 0)


@triton.jit
def value_column(sizes: tl.tuple, head: tl.tensor) -> tl.tensor:
    """How far a value head's v lies from the first head's in qkvz, and likewise its z."""
    return head // sizes.group * sizes.value_step + head % sizes.group * sizes.V


@triton.jit
def _down_rows(ptrs: tl.tensor, row_stride: tl.constexpr, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """BLOCK_ROWS rows of pointers from one.

    A thread's rows differ in their high bits. Added one by one, those become constants and take no registers.
    """
    rows = tl.arange(0, BLOCK_ROWS)[:, None]
    ptrs += (rows % 4).to(tl.int64) * row_stride
    for bit in tl.static_range(2, 8):
        ptrs += (rows & 1 << bit).to(tl.int64) * row_stride
    return ptrs


@triton.jit
def state_tile(
    pool: tl.tuple, sizes: tl.tuple, line: tl.tensor, head: tl.tensor, first_row: tl.tensor, SLICE_V: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Pointers to SLICE_V rows of one head's [V, K] state, and their mask."""
    corner = line * pool.line_stride + head.to(tl.int64) * pool.head_stride + first_row.to(tl.int64) * pool.v_stride
    rows, columns = tl.arange(0, SLICE_V)[:, None], tl.arange(0, sizes.BLOCK_K)[None, :]
    ptrs = _down_rows(pool.ptr + corner + columns.to(tl.int64) * pool.k_stride, pool.v_stride, SLICE_V)
    return ptrs, (first_row + rows < sizes.V) & (columns < sizes.K)


@triton.jit
def token_tile(
    ptr: tl.tensor, row_stride: tl.constexpr, width: tl.tensor, BLOCK_ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Pointers to BLOCK_ROWS tokens' rows of scratch from `ptr`, and the mask of their first `width` columns."""
    columns = tl.arange(0, COLUMNS)[None, :]
    return _down_rows(ptr + columns, row_stride, BLOCK_ROWS), columns < width


@triton.jit
def square_tile(
    squares_ptr: tl.tensor, place: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Pointers to the first square of `count` tokens. Its mask leaves out runs of 32 zeros above the diagonal."""
    ptrs, _ = token_tile(squares_ptr + place * (2 * CHUNK), 2 * CHUNK, CHUNK, CHUNK, CHUNK)
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return ptrs, (rows < count) & (columns // 32 <= rows // 32)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """acc + a b in fp32, where `acc` may be None. fp32 operands keep nearly all their precision."""
    precision: tl.constexpr = "tf32x3" if PTX and a.dtype == tl.float32 else "ieee"
    return tl.dot(dot_operand(a), dot_operand(b), acc, input_precision=precision)
